#!lua flags=allow-oom
-- A worker says that it is alive, and in what state. Its first heartbeat, with a profile, registers it.
-- params: a `Heartbeat`
-- bytes:  its profile, when that has changed or Redis does not have it
-- reply:  'unregistered' if it must send its profile; else what it should be running, as {job, attempt, ...}
local CONST, KEY = import 'schema'
local call, params, report, guard, reply, SHARD = import 'base'
local now = import 'clock'
local commit = import 'dispatch'
local Pool = import 'pools'
local setting = import 'settings'
local Sweep = import 'sweep'
local Worker = import 'workers'

local id, profile_json = params.worker, ARGV[2]

local function advertise_model(name, routes)
  local model = cjson.decode(call('HGET', KEY.models, name) or '{"routes": {}}')
  for _, route in ipairs(routes) do model.routes[route] = true end
  model.seen = now
  call('HSET', KEY.models, name, cjson.encode(model))
end

local function register(worker)
  local profile = cjson.decode(profile_json)
  worker.name, worker.provider, worker.role = profile.name, profile.provider, profile.role
  worker.capacity, worker.swaps = profile.capacity, profile.loaded ~= cjson.null
  worker.engine = profile.engine
  call('HSET', KEY.profiles, id, profile_json)
  call('HSETNX', KEY.workers, id, '{}') -- the sweep below expects a record for each profile
  Pool.register(id, profile)
  for _, name in ipairs(profile.models) do guard(nil, advertise_model, name, profile.routes) end
  call('EXPIRE', KEY.models, math.ceil(setting('model_memory')))
end

local worker = Worker.get(id)
if not worker then
  local has_jobs = call('EXISTS', KEY.running .. id) == 1
  if has_jobs then report(nil, 'a worker that has jobs has no record') end
  if has_jobs or not profile_json then return reply('unregistered') end
  worker = {
    id = id, running = 0, prompt_bytes = 0, suspects = 0, requests = 0, succeeded = 0, failed = 0, seconds = 0,
  }
end
if profile_json then register(worker) end

worker.state, worker.tokens, worker.pace = params.state, params.tokens, params.pace
worker.max_failures, worker.script_version = params.max_failures, CONST.SCRIPT_VERSION
worker.problem, worker.problem_since = params.problem, params.problem and (worker.problem_since or now)
worker.trial_due = nil
if worker.failure_runs then
  local Outliers = import 'outliers'
  guard(nil, Outliers.review, worker)
end
Worker.put(id, worker)
call('SET', KEY.heartbeat .. id, now, 'PX', params.lifetime)
if params.pace then -- the fleet's average pace stands in for a worker that has not been measured
  call('HSET', SHARD, 'pace', 0.8 * (tonumber(call('HGET', SHARD, 'pace')) or params.pace) + 0.2 * params.pace)
end
Sweep.run()
call('HSET', SHARD, 'beaten', params.lifetime)
if Worker.get(id) then Sweep.revisit(worker) end
commit()
return reply(call('HGETALL', KEY.running .. id))
