-- Taking a healthy job off its worker, for a job of higher priority or because the worker drains.
--
-- The worker is told, not asked. Each flush says how the output so far can be resumed, so that is
-- known here for exactly what readers have, and whatever is not yet flushed falls to the fence.
--#include lifecycle
--#include placement

local Yielding = {}
local VICTIMS_COMPARED = 16

-- A replay might not repeat the text, so a job moves only with no output or by continuing.
local function can_move(job, worker)
  return not Placement.has_output(job) or Placement.ability_to_continue(job, worker) == ABILITY.yes
end

-- The worker's job that has least to lose, among those below this priority that can move.
local function victim_on(worker, priority)
  local key, below = P .. 'preemptible:' .. worker.id, string.format('(%.0f', priority)
  for _, stake in ipairs(call('ZRANGE', key, '-inf', below, 'BYSCORE', 'LIMIT', 0, STEPS)) do
    local job = Job.get(string.sub(stake, 14))
    if can_move(job, worker) then return job end
    local may_yet = Placement.ability_to_continue(job, worker) == ABILITY.unknown
    if not may_yet then Life.set_preemptible(job, false) end
  end
end

local function loses_less(a, b)
  if a.spec.priority ~= b.spec.priority then return a.spec.priority < b.spec.priority end
  return a.state.stake < b.state.stake
end

-- Frees a seat for the job, if a preemptible one of lower priority has one that suits it.
-- With no seat, also whether there is such a job at all.
function Yielding.preempt(job)
  local victim, seat, compared, outranks = nil, nil, 0, false
  Pool.first(job.spec.pool, P .. 'preemptible', job.spec.priority, function(worker)
    outranks = true
    local offered = Worker.ready(worker) and worker.running <= worker.capacity and Placement.seat_on(job, worker)
    local candidate = offered and victim_on(worker, job.spec.priority)
    if candidate and (not victim or loses_less(candidate, victim)) then victim, seat = candidate, offered end
    compared = compared + (candidate and 1 or 0)
    return compared == VICTIMS_COMPARED
  end)
  if not victim then return nil, outranks end
  victim.state.yields = (victim.state.yields or 0) + 1
  Life.requeue(victim, 'it yielded to a job of higher priority')
  return seat
end

-- Moves a draining worker's jobs to seats that are free now. An unstreamed job that is under way
-- would lose all its work, so it stays, as does any job with nowhere to go.
function Yielding.hand_over(worker)
  for _, id in ipairs(call('HRANDFIELD', P .. 'running:' .. worker.id, STEPS)) do
    local job = Job.get(id)
    local movable = job.state.worker == worker.id and (job.spec.streamed or not job.state.counted)
    local seat = movable and Placement.seat(job)
    if seat and can_move(job, seat.worker) then
      Life.requeue(job, 'its worker was draining')
      Life.assign(job, seat)
    end
  end
end
