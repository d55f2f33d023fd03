-- Moves a job that asked for a model name to another of the models behind that name. Only a job with no
-- output moves, so an answer is always one model's.
--
-- Queued jobs with the same choices form a group. What holds for a group's oldest job holds for all of
-- it, so the sweep looks at no other.
local KEY = import 'schema'
local call = import 'base'
local now = import 'clock'
local Ejection = import 'ejections'
local Job = import 'jobs'
local Lane = import 'lanes'
local Pool = import 'pools'
local Quotas = import 'quotas'
local Worker = import 'workers'

local Fallback = {}

-- The pools that the job may move to, the best first.
local function choices(job)
  local pools, state = {}, job.state
  if state.resume ~= 'restart' or job.spec.streamed and job.size > 0 then return pools end
  for _, pool in ipairs(job.spec.fallback_pools) do
    if pool ~= job.spec.pool and not (state.failed_pools or {})[pool] then pools[#pools + 1] = pool end
  end
  return pools
end

-- Whether the pool has a worker in service, and with `free` one that has a free slot. An ejected model
-- that is due a trial job counts, or it would never get one.
function Fallback.is_served(pool, free)
  local stand_in = { spec = { model = cjson.decode(pool)[1] } }
  local function in_service(worker)
    local run = Ejection.of(worker, stand_in)
    return (not free or Worker.has_slot(worker)) and (not run or Ejection.trial_due(worker, run))
  end
  Pool.count(pool, 0, 0) -- which workers fit a pool is known only once it exists
  if not free then return (Pool.has(pool, in_service)) end
  Worker.sort()
  return Pool.first(pool, KEY.free .. 'mixed', nil, in_service)
    or Pool.first(pool, KEY.free .. 'decode', nil, in_service)
end

-- The first of the job's other pools that is served, if any.
function Fallback.choose(job, free)
  for _, pool in ipairs(choices(job)) do
    if Fallback.is_served(pool, free) then return pool end
  end
end

-- Gives the job another pool and model, and returns its new spec as JSON. The old JSON is edited, since
-- cjson would round its large numbers. Those two fields are its first.
function Fallback.redirect(job, spec_json, pool, why)
  local spec = job.spec
  job.state.fell_back = spec.model .. ' ' .. why
  spec.pool, spec.model, spec.lane = pool, cjson.decode(pool)[1], nil
  local rest = string.sub(spec_json, (string.find(spec_json, ',"route":', 1, true)))
  return '{"pool":' .. cjson.encode(pool) .. ',"model":' .. cjson.encode(spec.model) .. rest
end

-- Puts a queued job in its group, under the time from which it may overflow.
function Fallback.watch(job)
  local NEVER, pools = 1e13, choices(job)
  if #pools == 0 then return end
  local group = redis.sha1hex(job.spec.pool .. table.concat(pools))
  job.state.fallback_group = group
  call('ZADD', KEY.fallback_group .. group, now + (job.spec.overflow_after or NEVER), job.id)
  call('SADD', KEY.fallback_groups, group)
end

function Fallback.unwatch(job)
  call('ZREM', KEY.fallback_group .. job.state.fallback_group, job.id)
  job.state.fallback_group = nil
end

-- Moves a queued job to the end of its lane in another pool, where it has all its attempts again.
function Fallback.move(job, pool, why)
  local state = job.state
  if state.fallback_group then Fallback.unwatch(job) end
  Lane.remove(job)
  Pool.count(job.spec.pool, -1, 0)
  call('HSET', job.key, 'spec', Fallback.redirect(job, call('HGET', job.key, 'spec'), pool, why))
  state.earlier_attempts, state.model, state.crashes, state.suspect = state.attempts, nil, nil, nil
  state.failed_on, state.failure_streak, state.retry_at, state.held_against = nil, nil, nil, nil
  if Lane.push(job) then Quotas.charge_lane(Lane.id(job.spec), job.spec.tenant) end
  Pool.count(pool, 1, 0)
  Lane.wait(job)
  Fallback.watch(job)
  Job.save(job)
end

return Fallback
