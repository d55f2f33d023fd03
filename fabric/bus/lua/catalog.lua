#!lua flags=allow-oom
-- The models that the shard knows and, from shard 0, the other shards and the version of the configuration.
-- reply:  {{name, ModelRecord, ...}, {shard, ...}, {retired shard, ...}, version}
local KEY = import 'schema'
local call, guard, reply = import 'base'
local now = import 'clock'
local setting = import 'settings'

local function is_recent(record)
  return cjson.decode(record).seen + setting('model_memory') * 1000 >= now
end

local stored, models = call('HGETALL', KEY.models), {}
for i = 1, #stored, 2 do
  if guard(nil, is_recent, stored[i + 1]) then
    models[#models + 1] = stored[i]
    models[#models + 1] = stored[i + 1]
  else
    call('HDEL', KEY.models, stored[i])
  end
end
local version = call('HGET', KEY.config, 'version') or ''
return reply({ models, call('SMEMBERS', KEY.shards), call('SMEMBERS', KEY.retired_shards), version })
