#!lua flags=no-writes
-- Checks this user's ACL before any other script runs, since a denied command aborts a script halfway.
-- reply:  what is denied, in words that the shard's prefix can follow; or nil
local KEY = import 'schema'
local reply = import 'base'

if not redis.acl_check_cmd('SET', KEY.job .. 'any', '') then return reply('keys') end
if not redis.acl_check_cmd('SPUBLISH', KEY.inbox_channel .. 'any', '') then return reply('channels') end
if not redis.acl_check_cmd('PUBSUB', 'SHARDNUMSUB', KEY.inbox_channel .. 'any') then
  return reply('command PUBSUB SHARDNUMSUB, which finds live workers in')
end
return reply()
