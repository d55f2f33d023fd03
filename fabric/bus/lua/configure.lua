#!lua flags=allow-oom
-- Changes the shard's settings. Only those that were ever set are stored.
-- params: the settings to change
-- reply:  the stored settings, as JSON
--#include base

local settings = cjson.decode(call('HGET', SHARD, 'settings') or '{}')
for name, value in pairs(params) do settings[name] = value end
if next(params) then call('HSET', SHARD, 'settings', cjson.encode(settings)) end
if params.model_memory then call('EXPIRE', P .. 'models', math.ceil(params.model_memory)) end
return cjson.encode(settings)
