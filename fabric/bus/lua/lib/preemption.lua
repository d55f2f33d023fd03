-- Takes a healthy job off its worker, for a job of higher priority, a drain, or an operator who asks.
--
-- The worker is told, not asked. Each flush says how the output so far can be resumed, so Redis knows
-- that for exactly what readers have. Output that was not yet flushed is rejected by the fence.
local KEY = import 'schema'
local call, guard, BATCH = import 'base'
local Job = import 'jobs'
local Lifecycle, RANK_WIDTH = import 'lifecycle'
local Placement, ABILITY = import 'placement'
local Pool = import 'pools'
local Worker, tokenizes = import 'workers'

local Preemption = {}

-- A replay might not repeat the text, so a job moves only if it has no output or can be continued.
local function can_move(job, worker)
  return not Placement.has_output(job) or Placement.ability_to_continue(job, worker) == ABILITY.yes
end

-- The worker's job that has least to lose, among those below this priority that can move.
local function victim_on(worker, priority)
  local key, below = KEY.preemptible_jobs .. worker.id, string.format('(%.0f', priority)
  for _, rank in ipairs(call('ZRANGE', key, '-inf', below, 'BYSCORE', 'LIMIT', 0, BATCH)) do
    local job = Job.listed(string.sub(rank, RANK_WIDTH + 1))
    if job then
      if can_move(job, worker) then return job end
      local awaits_probe = Placement.ability_to_continue(job, worker) == ABILITY.unknown
      if not awaits_probe then Lifecycle.set_preemptible(job, false) end
    end
  end
end

local function loses_less(a, b)
  if a.spec.priority ~= b.spec.priority then return a.spec.priority < b.spec.priority end
  return a.state.preemption_rank < b.state.preemption_rank
end

-- Frees a slot for the job, if a preemptible job of lower priority has one that suits it.
-- With no slot, also whether its pool's workers run any such job at all.
function Preemption.preempt(job)
  local MAX_COMPARED = 16
  if tokenizes(job.spec.pool) then return nil end
  local victim, slot, compared, outranks = nil, nil, 0, false
  Pool.first(job.spec.pool, KEY.preemptible_workers, job.spec.priority, function(worker)
    outranks = true
    local would_have_slot = worker and worker.running - (worker.tokenizing or 0) <= worker.capacity
    local offered = would_have_slot and Worker.ready(worker) and Placement.slot_on(job, worker)
    local candidate = offered and victim_on(worker, job.spec.priority)
    if candidate and (not victim or loses_less(candidate, victim)) then victim, slot = candidate, offered end
    compared = compared + (candidate and 1 or 0)
    return compared == MAX_COMPARED
  end)
  if not victim then return nil, outranks end
  victim.state.yields = (victim.state.yields or 0) + 1
  Lifecycle.requeue(victim, 'it yielded to a job of higher priority')
  return slot
end

-- Moves a draining worker's jobs to slots that are free now. A unary job that has started would lose
-- all its work, so it stays, as does any job with nowhere to go.
function Preemption.drain(worker)
  local function move(job)
    local movable = job.state.worker == worker.id and (job.spec.streamed or not job.state.counted)
    local slot = movable and Placement.find_slot(job)
    if slot and can_move(job, slot.worker) then
      Lifecycle.requeue(job, 'its worker was draining')
      Lifecycle.assign(job, slot)
    end
  end
  for _, id in ipairs(call('HRANDFIELD', KEY.running .. worker.id, BATCH)) do
    local job = Job.listed(id)
    if job then guard(id, move, job) end
  end
end

-- Moves a running job to a slot that is free now on another worker. Returns 'moved', or why it did not.
function Preemption.move(job)
  local slot = Placement.find_slot_elsewhere(job)
  if not slot then return 'no_slot' end
  if not can_move(job, slot.worker) then return 'not_continued' end
  Lifecycle.requeue(job, 'an operator moved it')
  Lifecycle.assign(job, slot)
  return 'moved'
end

return Preemption
