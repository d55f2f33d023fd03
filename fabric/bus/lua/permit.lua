#!lua flags=no-writes
-- Checks this user's rights before any other script runs, since a denied call aborts one halfway.
-- reply:  what is denied, or nil
--#include base

if not redis.acl_check_cmd('SET', P .. 'job:any', '') then return 'keys' end
if not redis.acl_check_cmd('SPUBLISH', P .. 'inbox:any', '') then return 'channels' end
