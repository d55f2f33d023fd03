-- Which worker gets a job. A seat is {worker}, or {worker, prefill} for a prefill/decode pair.
--#include pools
--#include warmth

local Placement = {}
local SHUN = 5000 -- how long past its backoff a retry holds out for a worker that has not failed it
local WARM_WAITERS = 16 -- per pool; each is looked at on every dispatch

local SUSPECTS_DOUBLE = 2000

local ABILITY = { yes = 3, unknown = 2, ['best-effort'] = 2, no = 1, other_weights = 0 }

local function of_model(by_model, model)
  return by_model and (by_model[model] or by_model[model .. ':latest'])
end

-- How surely this worker could continue the job's partial answer.
function Placement.ability_to_continue(job, worker)
  local profile, model, state = Profile.get(worker.id), job.spec.model, job.state
  if state.model and of_model(profile.weights, model) ~= state.model.weights then return ABILITY.other_weights end
  if state.resume == 'continue' or state.resume == 'either' then
    return ABILITY[(of_model(profile.continuation, model) or {})[job.spec.route] or 'no']
  end
  local resumes, ability = of_model(profile.resumes, model) or {}, state.needs and ABILITY.yes or ABILITY.no
  for _, need in ipairs(state.needs or {}) do ability = math.min(ability, ABILITY[resumes[need] or 'no']) end
  return ability
end

function Placement.has_output(job)
  return job.state.resume ~= 'restart'
end

local function failed_it(job, worker)
  return job.state.failed_on and job.state.failed_on[worker.id]
end

-- Whether `other` is no worse a place to resume the job than `worker`, counting "may be able" as able.
local function as_able(job, other, worker)
  if not Placement.has_output(job) then return true end
  return Placement.ability_to_continue(job, other) >= math.min(Placement.ability_to_continue(job, worker), ABILITY.unknown)
end

-- A job runs on a worker only if all three of these rules allow it.

-- A first retry goes to another worker at once. Any other waits out its backoff.
local function retries_back_off(job, worker)
  local state = job.state
  if not state.failed_on then return true end
  if not failed_it(job, worker) then return state.streak == 1 or now >= state.retry_at end
  return now >= state.retry_at + SHUN or now >= state.retry_at and not Pool.has(job.spec.pool, function(other)
    return not failed_it(job, other) and as_able(job, other, worker)
  end)
end

-- Half an answer goes to a worker as able to continue it as any in the pool. One that may be able
-- goes before one that is able but has failed the job.
local function answers_go_on(job, worker)
  if not Placement.has_output(job) then return true end
  local ability = Placement.ability_to_continue(job, worker)
  return ability == ABILITY.yes or not Pool.has(job.spec.pool, function(other)
    return Placement.ability_to_continue(job, other) > ability and (ability <= ABILITY.no or not failed_it(job, other))
  end)
end

-- A job that has lost three engines may be what kills them, or a bystander. Kept apart, they show
-- which. A worker whose engine survives its first suspect takes twice as many every few seconds.
local function suspects_keep_apart(job, worker)
  if (job.state.crashes or 0) < 3 or worker.suspects == 0 then return true end
  return worker.suspects < 2 ^ math.floor((now - (worker.first_suspect or now)) / SUSPECTS_DOUBLE)
end

local function allows(job, worker)
  return suspects_keep_apart(job, worker) and retries_back_off(job, worker) and answers_go_on(job, worker)
end

local function best_free(job, role, wanted)
  Worker.sort()
  return Pool.first(job.spec.pool, P .. 'free:' .. role, nil, function(worker)
    return Worker.has_slot(worker) and wanted(worker)
  end)
end

-- The seat that a slot on this worker gives the job, if any. A decode worker needs a partner: the
-- compatible prefill worker with the least prompt in flight.
function Placement.seat_on(job, worker, rules)
  rules = rules or allows
  if not rules(job, worker) then return nil end
  if worker.role == 'mixed' then return { worker = worker } end
  local prefill = best_free(job, 'prefill', function(other) return compatible(other, worker) and rules(job, other) end)
  return prefill and { worker = worker, prefill = prefill }
end

local function best_seat(job, role, rules)
  local seat
  best_free(job, role, function(worker)
    seat = Placement.seat_on(job, worker, rules)
    return seat
  end)
  return seat
end

local function loaded(job, worker)
  local models, model = worker.swaps and Profile.get(worker.id).loaded, job.spec.model
  return not models or contains(models, model) or contains(models, model .. ':latest')
end

-- The job's own cache is worth a busier worker, and a short wait. A shared one is worth neither.
local function with_warmth(job, seat)
  local warm, own = Warmth.find(job)
  local pool = job.spec.pool
  if not (Worker.ready(warm) and warm.role == 'mixed' and Pool.served_by(pool, warm.id) and allows(job, warm)) then
    return seat
  end
  if Worker.has_slot(warm) then
    local about_as_idle = warm.running <= 1.25 * seat.worker.running + 1 and loaded(job, warm)
    return (own or about_as_idle) and { worker = warm } or seat
  end
  local waits = own and now < job.state.submitted + setting('warm_wait') * 1000
    and (job.state.ahead or call('ZCARD', P .. 'ahead:' .. pool) < WARM_WAITERS)
  return not waits and seat or nil, waits
end

-- A pair if one is free; else a mixed worker, preferring a loaded model and then a warm cache.
-- With no seat, also whether the job chose to wait for its cache.
function Placement.seat(job)
  local seat = best_seat(job, 'decode', allows) or best_seat(job, 'mixed', allows)
  if not seat or seat.prefill or setting('policy') ~= 'fastest' then return seat end
  if not loaded(job, seat.worker) then
    seat = best_seat(job, 'mixed', function(_, worker) return loaded(job, worker) and allows(job, worker) end) or seat
  end
  return with_warmth(job, seat)
end

-- Whether the job's pool has a free seat, were the job not particular.
function Placement.has_room(job)
  local function anywhere() return true end
  return best_seat(job, 'mixed', anywhere) or best_seat(job, 'decode', anywhere)
end
