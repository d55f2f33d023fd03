-- The sweep: fails over the jobs of dead workers, ends overdue jobs, moves queued ones to their fallbacks,
-- and deletes what is no longer used. It keeps its own state in the shard's hash.
local CONST, KEY = import 'schema'
local call, report, guard, SHARD, BATCH, replication_id, min_version = import 'base'
local reconcile = import 'reconcile'
local now = import 'clock'
local dispatch = import 'dispatch'
local Fallback = import 'fallback'
local History = import 'history'
local Job = import 'jobs'
local Lane, GROUP, AHEAD = import 'lanes'
local Lifecycle, Server = import 'lifecycle'
local Pool = import 'pools'
local Preemption = import 'preemption'
local Publisher = import 'publisher'
local setting = import 'settings'
local sweep_due, swept, was_behind = import 'sweep_state'
local Worker, woken = import 'workers'

local Sweep = {}

-- Calls `take` on up to `budget` jobs of a worker that is gone, and deletes the worker once it has
-- none. Returns what is left of the budget.
function Sweep.remove_worker(worker, budget, take)
  worker.state = 'unhealthy'
  Worker.put(worker.id, worker)
  local had = worker.running
  for _, id in ipairs(call('HRANDFIELD', KEY.running .. worker.id, budget)) do
    local job = Job.listed(id)
    if job then guard(id, take, job) end
  end
  Worker.rerank(worker)
  if worker.running == 0 then
    Pool.register(worker.id, nil)
    call('DEL', KEY.heartbeat .. worker.id, KEY.journal .. worker.id, KEY.epoch .. worker.id)
    call('HDEL', KEY.profiles, worker.id)
    Worker.put(worker.id, false)
  end
  return budget - (had - worker.running)
end

-- Removes a dead worker. Each of its jobs is retried elsewhere, or ended.
function Sweep.fail_over(worker, budget)
  local result = { kind = 'failed', lost = true, reason = 'worker ' .. worker.name .. ' was lost' }
  return Sweep.remove_worker(worker, budget, function(job) Lifecycle.fail(job, worker.id, result) end)
end

-- A worker is dead once its heartbeat has expired, or its channel has had no subscriber for a while.
-- The second finds a killed process at once, since its connection closes.
local function is_dead(worker)
  local MAX_UNSUBSCRIBED = 500
  local id = worker.id
  if call('EXISTS', KEY.heartbeat .. id) == 0 then return true end
  local since = not Publisher.has_subscriber(KEY.worker_channel .. id) and (worker.unsubscribed_since or now) or nil
  if since ~= worker.unsubscribed_since then
    worker.unsubscribed_since = since
    Worker.put(id, worker)
  end
  return since and now - since >= MAX_UNSUBSCRIBED
end

-- Release 0.1.0 ignores `min_version`, and its workers cannot take over a compact job. So when one has
-- joined, the shard goes back to the old format.
local function downgrade_for(worker)
  if min_version == CONST.COMPACT_VERSION and not worker.script_version then call('HSET', SHARD, 'min_version', 1) end
end

local function fail_over_dead_workers(budget)
  local ids = call('HKEYS', KEY.workers)
  if #ids ~= call('HLEN', KEY.profiles) then report(nil, "a worker's record or profile is missing") end
  for _, id in ipairs(ids) do
    local worker = budget > 0 and Worker.get(id)
    if worker then downgrade_for(worker) end
    if worker and guard(nil, is_dead, worker) then budget = guard(nil, Sweep.fail_over, worker, budget) or budget end
  end
  return budget
end

local function end_overdue_jobs(budget, grace)
  local function check(job)
    local deadline = Lifecycle.enforce_deadline(job, math.max(tonumber(call('HGET', job.key, 'seen')), grace))
    if deadline then call('ZADD', KEY.due, deadline, job.id) end
    return true
  end
  local ids = call('ZRANGE', KEY.due, '-inf', now, 'BYSCORE', 'LIMIT', 0, budget)
  for _, id in ipairs(ids) do
    local job = Job.listed(id)
    -- A job that fails here is put off for a second, so that it hides no others.
    if not (job and guard(id, check, job)) then call('ZADD', KEY.due, 'XX', now + 1000, id) end
  end
  return budget - #ids
end

-- Moves the oldest job of a group, if it should fall back. Returns whether the next is worth a look.
local function fall_back(group)
  local key = KEY.fallback_group .. group
  local id, overflows_at = unpack(call('ZRANGE', key, 0, 0, 'WITHSCORES'))
  if not id then
    call('SREM', KEY.fallback_groups, group)
    call('SREM', KEY.stranded_groups, group)
    return false
  end
  local ok, job = pcall(Job.get, id)
  if not (ok and job and job.state.phase == 'queued' and job.state.fallback_group == group) then
    return call('ZREM', key, id) -- release 0.1.0 took it, or Redis lost it
  end
  local served = Fallback.is_served(job.spec.pool)
  -- An overflow needs a free slot. In another queue the job could wait longer than in its own.
  local pool = (not served or tonumber(overflows_at) <= now) and Fallback.choose(job, served)
  if not pool then return Fallback.list_group(group, job.spec.pool) end
  Fallback.move(job, pool, served and 'had no free slot in time' or 'had no worker in service')
  if served then dispatch() end
  return not served or job.state.phase ~= 'queued'
end

local function move_to_fallbacks(budget)
  local MAX_GROUPS = 32
  for _, list in ipairs({ KEY.fallback_groups, KEY.stranded_groups }) do
    for _, group in ipairs(call('SRANDMEMBER', list, MAX_GROUPS)) do
      while budget > 0 and guard(nil, fall_back, group) do budget = budget - 1 end
    end
  end
  return budget
end

-- A lane that never empties would keep a consumer for every worker that ever read it. Deleting an idle
-- consumer is safe, since reading creates it again. Returns whether more pools are due to go.
local function delete_unused()
  local POOL_IDLE = 1000
  local more = Pool.delete_idle(now - POOL_IDLE)
  for _, id in ipairs(call('HRANDFIELD', KEY.lanes, 2)) do
    for _, consumer in ipairs(Lane.get(id) and call('XINFO', 'CONSUMERS', KEY.lane .. id, GROUP) or {}) do
      local name, pending = consumer[2], consumer[4]
      if pending == 0 then
        call('XGROUP', 'DELCONSUMER', KEY.lane .. id, GROUP, name)
      elseif name ~= AHEAD and not Worker.get(name) then
        report(nil, 'a worker that has jobs has no record')
      end
    end
  end
  local tenants_kept = call('EXISTS', KEY.backlog) * setting('max_lanes')
  call('ZREMRANGEBYRANK', KEY.turns, 0, -tenants_kept - 1)
  return more
end

-- After a gap between sweeps, or on another server, Redis itself was away, so workers and readers only
-- seem silent. They get a grace period of one heartbeat's lifetime. No second one is given until a
-- heartbeat has come. Otherwise a shard with no workers, swept now and then by a reader, would always
-- be in its grace period. Returns when the period ends.
local function update_grace()
  local MAX_GAP = 1000
  local grace, heartbeat_lifetime = unpack(call('HMGET', SHARD, 'grace', 'beaten'))
  local info = redis.pcall('INFO', 'replication')
  local current = type(info) == 'string' and string.match(info, 'master_replid:(%x+)') or ''
  grace = tonumber(grace) or 0
  if swept and heartbeat_lifetime and (now - swept > MAX_GAP or current ~= (replication_id or '')) then
    grace = now + heartbeat_lifetime
    call('HDEL', SHARD, 'beaten')
  end
  call('HSET', SHARD, 'swept', now, 'replication', current, 'grace', grace)
  Server.id = string.sub(current, 1, 8)
  return grace
end

-- Sweeps, unless that was done a moment ago. Returns whether it left work for another call.
function Sweep.run()
  local CLEAN_EVERY = 500
  if not sweep_due then return false end
  -- No older release has used a shard that was never swept, so it starts with the newest format.
  if not swept then call('HSETNX', SHARD, 'min_version', CONST.COMPACT_VERSION) end
  local grace = update_grace()
  local budget = now < grace and BATCH or fail_over_dead_workers(BATCH)
  if now >= grace then budget = move_to_fallbacks(budget) end
  local behind = budget == 0 or end_overdue_jobs(budget, grace) == 0
  if was_behind or math.floor(now / CLEAN_EVERY) ~= math.floor((swept or 0) / CLEAN_EVERY) then
    behind = guard(nil, delete_unused) or behind
    behind = guard(nil, reconcile) or behind
    behind = guard(nil, History.trim) or behind -- the setting may have been lowered
  end
  if behind then
    call('HSET', SHARD, 'behind', 1)
  elseif was_behind then
    call('HDEL', SHARD, 'behind')
  end
  return behind
end

-- Looks again at what this worker could take or give up. Some waits end by the clock alone, with no
-- event to run the dispatcher: a backoff, the wait for a prefix cache, a drain with nowhere to go.
function Sweep.revisit(worker)
  Worker.rerank(worker)
  if worker.drained or worker.state == 'draining' then
    Preemption.drain(worker)
  else
    woken.workers[worker.id] = true
  end
end

return Sweep
