#!lua flags=no-writes
-- Checks this user's ACL before any other script runs, since a denied command aborts a script halfway.
-- reply:  what is denied ('keys' or 'channels'), or nil
local KEY = import 'schema'
local reply = import 'base'

if not redis.acl_check_cmd('SET', KEY.job .. 'any', '') then return reply('keys') end
if not redis.acl_check_cmd('SPUBLISH', KEY.inbox_channel .. 'any', '') then return reply('channels') end
return reply()
