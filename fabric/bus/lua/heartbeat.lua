#!lua flags=allow-oom
-- A worker says that it is alive and how it is. Its first heartbeat, with a profile, enrols it.
-- params: worker, lifetime, state, tokens, pace
-- bytes:  its profile, when that has changed or the server does not have it
-- reply:  nil if it must send its profile; else what it should be running, as {job, attempt, ...}
--
-- models   hash: name -> when a worker last offered it, and on which routes
--#include upkeep

local id = params.worker

local function advertise(profile)
  for _, name in ipairs(profile.models) do
    local model = cjson.decode(call('HGET', P .. 'models', name) or '{"routes": {}}')
    for _, route in ipairs(profile.routes) do model.routes[route] = true end
    model.seen = now
    call('HSET', P .. 'models', name, cjson.encode(model))
  end
  call('EXPIRE', P .. 'models', math.ceil(setting('model_memory')))
end

local worker = Worker.get(id)
if ARGV[2] then
  local profile = cjson.decode(ARGV[2])
  worker = worker
    or { id = id, running = 0, volume = 0, suspects = 0, requests = 0, succeeded = 0, failed = 0, seconds = 0 }
  worker.name, worker.provider, worker.role = profile.name, profile.provider, profile.role
  worker.capacity, worker.swaps = profile.capacity, profile.loaded ~= cjson.null
  worker.engine = profile.engine
  call('HSET', P .. 'profiles', id, ARGV[2])
  Pool.enrol(id, profile)
  advertise(profile)
elseif not worker then
  return nil
end

worker.state, worker.tokens, worker.pace = params.state, params.tokens, params.pace
Worker.put(id, worker)
call('SET', P .. 'alive:' .. id, now, 'PX', params.lifetime)
if params.pace then -- the fleet's usual pace stands in for a worker that has not been measured
  call('HSET', SHARD, 'pace', 0.8 * (tonumber(call('HGET', SHARD, 'pace')) or params.pace) + 0.2 * params.pace)
end
Upkeep.sweep()
call('HSET', SHARD, 'beaten', params.lifetime)
if Worker.get(id) then Upkeep.attend(worker) end
commit()
return call('HGETALL', P .. 'running:' .. id)
