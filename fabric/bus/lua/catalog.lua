#!lua flags=allow-oom
-- The models that the shard knows and, from shard 0, the other shards that workers have joined.
-- reply:  {{name, record, ...}, {shard, ...}}
--#include base

local stored, models = call('HGETALL', P .. 'models'), {}
for i = 1, #stored, 2 do
  if cjson.decode(stored[i + 1]).seen + setting('model_memory') * 1000 < now then
    call('HDEL', P .. 'models', stored[i])
  else
    models[#models + 1] = stored[i]
    models[#models + 1] = stored[i + 1]
  end
end
return { models, call('SMEMBERS', P .. 'shards') }
