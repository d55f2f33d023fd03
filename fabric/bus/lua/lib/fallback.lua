-- Moves a job that asked for a model name to another of the models behind that name. Only a job with no
-- output moves, so an answer is always one model's.
--
-- Queued jobs with the same choices form a group. What holds for a group's oldest job holds for all of
-- it, so the sweep looks at no other. A caller can make up requirements without end, and so groups. Those
-- that no worker fits are therefore listed apart, where they delay no other.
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
    local used = state.attempts_by_pool and state.attempts_by_pool[pool] or 0
    if pool ~= job.spec.pool and used < job.spec.max_attempts then pools[#pools + 1] = pool end
  end
  return pools
end

-- Whether the pool has a worker in service, and with `free` one that has a free slot. An ejected model
-- that is due a trial job counts, or it would never get one.
function Fallback.is_served(pool, free)
  local stand_in = { spec = { model = cjson.decode(pool)[1] } }
  local function in_service(worker)
    local run = Ejection.of(worker, stand_in)
    return not run or Ejection.trial_due(worker, run)
  end
  local function has_slot(worker) return Worker.has_slot(worker) and in_service(worker) end
  Pool.count(pool, 0, 0) -- which workers fit a pool is known only once it exists
  if not Pool.has(pool, in_service) then return false end
  if not free then return true end
  Worker.sort()
  return Pool.first(pool, KEY.free .. 'mixed', nil, has_slot) or Pool.first(pool, KEY.free .. 'decode', nil, has_slot)
end

-- The first of the job's other pools that is served, if any.
function Fallback.choose(job, free)
  for _, pool in ipairs(choices(job)) do
    if Fallback.is_served(pool, free) then return pool end
  end
end

-- Gives the job another pool and model, and returns its new spec as JSON. The old JSON is edited, since
-- cjson would round its large numbers. `Spec` begins with `pool`, `model` and `route`, in that order.
function Fallback.redirect(job, spec_json, pool, why)
  local spec = job.spec
  job.state.fell_back = spec.model .. ' ' .. why
  spec.pool, spec.model, spec.lane = pool, cjson.decode(pool)[1], nil
  local rest = string.sub(spec_json, (string.find(spec_json, ',"route":', 1, true)))
  return '{"pool":' .. cjson.encode(pool) .. ',"model":' .. cjson.encode(spec.model) .. rest
end

-- Lists a group according to whether any worker fits its pool.
function Fallback.list_group(group, pool)
  local fits = call('EXISTS', KEY.pool_workers .. pool) == 1
  call('SADD', fits and KEY.fallback_groups or KEY.stranded_groups, group)
  call('SREM', fits and KEY.stranded_groups or KEY.fallback_groups, group)
end

-- Puts a queued job in its group, under the time from which it may overflow.
function Fallback.watch(job)
  local NEVER, pools = 1e13, choices(job)
  if #pools == 0 then return end
  local group = redis.sha1hex(job.spec.pool .. table.concat(pools))
  job.state.fallback_group = group
  call('ZADD', KEY.fallback_group .. group, now + (job.spec.overflow_after or NEVER), job.id)
  if call('ZCARD', KEY.fallback_group .. group) == 1 then Fallback.list_group(group, job.spec.pool) end
end

function Fallback.unwatch(job)
  call('ZREM', KEY.fallback_group .. job.state.fallback_group, job.id)
  job.state.fallback_group = nil
end

-- Moves a queued job to the end of its lane in another pool. It has `max_attempts` in each, however often it
-- comes back to one. `for_good` gives up those that it has left here.
function Fallback.move(job, pool, why, for_good)
  local state, used = job.state, job.state.attempts_by_pool or {}
  used[job.spec.pool] = for_good and job.spec.max_attempts or state.attempts - (state.earlier_attempts or 0)
  state.attempts_by_pool, state.earlier_attempts = used, state.attempts - (used[pool] or 0)
  if state.fallback_group then Fallback.unwatch(job) end
  Lane.remove(job)
  Pool.count(job.spec.pool, -1, 0)
  call('HSET', job.key, 'spec', Fallback.redirect(job, call('HGET', job.key, 'spec'), pool, why))
  state.model, state.failed_on, state.failure_streak, state.retry_at, state.held_against = nil, nil, nil, nil, nil
  if Lane.push(job) then Quotas.charge_lane(Lane.id(job.spec), job.spec.tenant) end
  Pool.count(pool, 1, 0)
  Lane.wait(job)
  Fallback.watch(job)
  Job.save(job)
end

return Fallback
