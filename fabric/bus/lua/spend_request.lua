-- Counts a request against a key's rate limit. It keeps the times of the last `limit` requests, so the
-- limit holds in every window, where a counter reset each minute would let twice as many through.
-- KEYS:   the list of times, newest first; this call's receipt
-- ARGV:   limit, window in milliseconds
-- reply:  the milliseconds until a request would be allowed: 0 if this one was (to a repeated call too)
local recent, receipt = unpack(KEYS)
local limit, window = tonumber(ARGV[1]), tonumber(ARGV[2])

if redis.call('EXISTS', receipt) == 1 then return 0 end
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local oldest = redis.call('LINDEX', recent, limit - 1)
if oldest and oldest + window > now then return oldest + window - now end

redis.call('LPUSH', recent, now)
redis.call('PEXPIRE', recent, window)
redis.call('SET', receipt, '', 'PX', window)
-- Dropping two stale times for each new one keeps the list as short as the key's real rate.
for _ = 1, 2 do
  if redis.call('LINDEX', recent, -1) + window <= now then redis.call('RPOP', recent) end
end
return 0
