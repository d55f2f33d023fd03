-- The sweep: finds dead workers and overdue jobs, and deletes what is no longer used.
-- Its state is in the anchor hash: swept, replication, grace, and beaten (a heartbeat's lifetime,
-- if one came since the last grace began).
--#include dispatch

local Upkeep = {}
local SWEEP_EVERY, REDIS_AWAY, DEAF_FOR, POOL_IDLE = 100, 1000, 500, 1000

-- Takes up to `budget` jobs from a worker that is gone, and forgets it once it has none.
-- Returns what is left of the budget.
function Upkeep.retire(worker, budget, take)
  worker.state = 'unhealthy'
  Worker.put(worker.id, worker)
  for _, id in ipairs(call('HRANDFIELD', P .. 'running:' .. worker.id, budget)) do
    take(Job.get(id))
    budget = budget - 1
  end
  Worker.rank(worker)
  if worker.running == 0 then
    Pool.enrol(worker.id, nil)
    call('DEL', P .. 'alive:' .. worker.id)
    call('HDEL', P .. 'profiles', worker.id)
    Worker.put(worker.id, false)
  end
  return budget
end

local function dead(id)
  local worker = Worker.get(id)
  if not worker then return false end
  if call('EXISTS', P .. 'alive:' .. id) == 0 then return true end
  local deaf_since = not subscribed(Worker.channel(id)) and (worker.deaf_since or now) or nil
  if deaf_since ~= worker.deaf_since then
    worker.deaf_since = deaf_since
    Worker.put(id, worker)
  end
  return deaf_since and now - deaf_since >= DEAF_FOR
end

local function bury_dead_workers(budget)
  for _, id in ipairs(call('HKEYS', P .. 'workers')) do
    if budget > 0 and dead(id) then
      local ending = { kind = 'failed', lost = true, reason = 'worker ' .. Worker.get(id).name .. ' was lost' }
      budget = Upkeep.retire(Worker.get(id), budget, function(job) Life.fail(job, id, ending) end)
    end
  end
  return budget
end

local function end_overdue_jobs(budget, grace)
  for _, id in ipairs(call('ZRANGE', P .. 'due', '-inf', now, 'BYSCORE', 'LIMIT', 0, budget)) do
    local job = Job.get(id)
    local at = Life.enforce(job, math.max(tonumber(call('HGET', job.key, 'seen')), grace))
    if at then call('ZADD', P .. 'due', at, id) end
    budget = budget - 1
  end
  return budget
end

-- A gap between sweeps, or another server, means that Redis itself was away, and everyone only seems
-- silent. They get one heartbeat's lifetime. It is not given again until some worker has used it,
-- or a fleet with no workers left, swept now and then by a reader, would never be cleared.
local function grace_until(swept, replication, grace, beaten)
  local info = redis.pcall('INFO', 'replication')
  local server = type(info) == 'string' and string.match(info, 'master_replid:(%x+)') or ''
  if beaten and (now - swept > REDIS_AWAY or server ~= replication) then
    grace = now + beaten
    call('HDEL', SHARD, 'beaten')
  end
  call('HSET', SHARD, 'swept', now, 'replication', server, 'grace', grace)
  return grace
end

-- Returns whether it left work for another call.
function Upkeep.sweep()
  local last = call('HMGET', SHARD, 'swept', 'replication', 'grace', 'beaten', 'behind')
  local swept = tonumber(last[1]) or now - SWEEP_EVERY
  if math.abs(now - swept) < SWEEP_EVERY and not last[5] then return false end
  local grace = grace_until(swept, last[2] or '', tonumber(last[3]) or 0, last[1] and tonumber(last[4]))
  local budget = now < grace and STEPS or bury_dead_workers(STEPS)
  local behind = budget == 0 or end_overdue_jobs(budget, grace) == 0
  Pool.forget_idle(now - POOL_IDLE)
  Lane.tidy()
  call('ZREMRANGEBYSCORE', P .. 'kept', '-inf', now)
  if behind then call('HSET', SHARD, 'behind', 1) else call('HDEL', SHARD, 'behind') end
  return behind
end

-- Some waits end by the clock alone: a backoff, the wait for a warm cache, a drain with nowhere to go.
function Upkeep.attend(worker)
  Worker.rank(worker)
  if Worker.draining(worker) then Yielding.hand_over(worker) else woken.workers[worker.id] = true end
end
