-- Deletes a gateway key. The salt stays, so revoking the last key opens nothing.
--
-- KEYS  the table of keys
-- ARGV  name
-- Returns 1, or 0 if there is no such key.

local keys, name = KEYS[1], ARGV[1]

local digest = redis.call('HGET', keys, 'name:' .. name)
if not digest then
  return 0
end
redis.call('HDEL', keys, 'name:' .. name, 'key:' .. digest)
return 1
