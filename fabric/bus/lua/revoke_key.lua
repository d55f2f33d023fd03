-- Deletes a gateway key. The salt stays, so revoking the last key does not open the gateway.
-- KEYS:   the table of keys, this call's receipt
-- ARGV:   name, the receipt's lifetime in milliseconds
-- reply:  'revoked' (to a repeated call too), or 'unknown'
local keys, receipt = unpack(KEYS)
local name, lifetime = unpack(ARGV)

if redis.call('EXISTS', receipt) == 1 then return 'revoked' end
local digest = redis.call('HGET', keys, 'name:' .. name)
if not digest then return 'unknown' end
redis.call('HDEL', keys, 'name:' .. name, 'key:' .. digest)
redis.call('SET', receipt, '', 'PX', lifetime)
return 'revoked'
