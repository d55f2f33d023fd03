#!lua flags=allow-oom
--#include base

local settings = cjson.decode(header[2] or '{}')
for name, value in pairs(params.shared) do settings[name] = value end
if next(params.shared) then call('HSET', SHARD, 'settings', cjson.encode(settings)) end
for name, json in pairs(params.separate) do call('HSET', SHARD, name, json) end
if params.shared.model_memory then call('EXPIRE', P .. 'models', math.ceil(params.shared.model_memory)) end
return call('HGETALL', SHARD)
