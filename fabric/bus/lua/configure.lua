#!lua flags=allow-oom
-- Changes the shard's settings. Only those that were ever set are stored.
-- params: shared, the changes to the `settings` field; separate, the other changes, each as JSON
-- reply:  the shard's hash
local KEY = import 'schema'
local call, params, guard, reply, SHARD, settings_json = import 'base'

local settings = guard(nil, cjson.decode, settings_json or '{}') or {}
for name, value in pairs(params.shared) do settings[name] = value end
if next(params.shared) then call('HSET', SHARD, 'settings', cjson.encode(settings)) end
for name, json in pairs(params.separate) do call('HSET', SHARD, name, json) end
if params.shared.model_memory then call('EXPIRE', KEY.models, math.ceil(params.shared.model_memory)) end
return reply(call('HGETALL', SHARD))
