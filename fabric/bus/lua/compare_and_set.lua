#!lua flags=allow-oom
-- Changes fields of a hash, if others have the values that the caller read. An empty value is no field.
-- KEYS:   the hash
-- ARGV:   how many fields are compared; then each of those and each to change, with its value
-- reply:  1 if the changes are there now (to a repeated call too), else 0
local hash, first_change = KEYS[1], 2 + 2 * ARGV[1]

local function holds(first, last)
  for i = first, last, 2 do
    if (redis.call('HGET', hash, ARGV[i]) or '') ~= ARGV[i + 1] then return false end
  end
  return true
end

if not holds(2, first_change - 1) then return holds(first_change, #ARGV) and 1 or 0 end
for i = first_change, #ARGV, 2 do
  if ARGV[i + 1] == '' then redis.call('HDEL', hash, ARGV[i]) else redis.call('HSET', hash, ARGV[i], ARGV[i + 1]) end
end
return 1
