-- Stores a gateway key, unless another has its name.
-- KEYS:   the table of keys
-- ARGV:   name, digest, settings, a salt to keep if this is the first key
-- reply:  'stored' (to a repeated call too), or 'name_taken'
local keys = KEYS[1]
local name, digest, settings, salt = unpack(ARGV)

local holder = redis.call('HGET', keys, 'name:' .. name)
if holder and holder ~= digest then return 'name_taken' end
redis.call('HSETNX', keys, 'salt', salt)
redis.call('HSET', keys, 'name:' .. name, digest, 'key:' .. digest, settings)
return 'stored'
