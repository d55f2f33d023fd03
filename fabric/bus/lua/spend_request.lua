-- Counts a request against the rate limits of its key and its tenant: against all, or if one is reached, none.
-- It keeps the times of the latest requests, so a limit holds in every window, where a counter reset each
-- minute would let twice as many through.
-- KEYS:   this call's receipt; then for each limit its list of times, newest first
-- ARGV:   the window in milliseconds; then each limit
-- reply:  {1 if it was counted (to a repeated call too), then for each limit: {requests left, ms until one more is}}
local receipt, window = KEYS[1], tonumber(ARGV[1])
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local function allowance(recent, limit)
  local MAX_DROPPED = 100 -- the next calls drop the rest
  for _ = 1, MAX_DROPPED do
    local oldest = redis.call('LINDEX', recent, -1)
    if not oldest or oldest + window > now then break end
    redis.call('RPOP', recent)
  end
  local length = redis.call('LLEN', recent)
  local frees = (redis.call('LINDEX', recent, math.min(length, limit) - 1) or now) + window
  return { math.max(limit - length, frees <= now and 1 or 0), math.max(frees - now, 0) }
end

local replies = { 1 }
local repeated = redis.call('EXISTS', receipt) == 1
for i = 2, #KEYS do
  replies[i] = allowance(KEYS[i], tonumber(ARGV[i]))
  if replies[i][1] == 0 and not repeated then replies[1] = 0 end
end
if replies[1] == 0 or repeated then return replies end

for i = 2, #KEYS do
  redis.call('LPUSH', KEYS[i], now)
  redis.call('PEXPIRE', KEYS[i], window)
  replies[i][1] = replies[i][1] - 1
end
redis.call('SET', receipt, '', 'PX', window)
return replies
