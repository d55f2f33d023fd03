-- Counts a request against a key's rate. It keeps the times of the last `limit` requests, so the
-- limit holds in every window, where a counter reset each minute would let twice as many through.
--
-- KEYS  the list of times, newest first
-- ARGV  limit, window in milliseconds
-- Returns 0 if the request was counted, else the milliseconds until one would be.

local recent = KEYS[1]
local limit, window = tonumber(ARGV[1]), tonumber(ARGV[2])
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local oldest = redis.call('LINDEX', recent, limit - 1)
if oldest and oldest + window > now then
  return oldest + window - now
end

redis.call('LPUSH', recent, now)
redis.call('PEXPIRE', recent, window)
-- Dropping two stale times for each new one keeps the list as short as the key's real rate.
for _ = 1, 2 do
  if redis.call('LINDEX', recent, -1) + window <= now then
    redis.call('RPOP', recent)
  end
end
return 0
