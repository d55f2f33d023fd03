#!lua flags=no-writes
-- Reads the members of sorted sets whose score, a time in seconds, has passed.
-- KEYS:   the sets
-- ARGV:   the most members of each
-- reply:  {members, the earliest first} for each set
local time = redis.call('TIME')
local now = string.format('%d.%06d', time[1], time[2])
local due = {}
for i, key in ipairs(KEYS) do due[i] = redis.call('ZRANGE', key, '-inf', now, 'BYSCORE', 'LIMIT', 0, ARGV[1]) end
return due
