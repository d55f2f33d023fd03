-- Which worker gets a job. The answer is a slot: { worker }, or { worker, prefill } for a prefill/decode pair.
local KEY = import 'schema'
local call = import 'base'
local Affinity = import 'affinity'
local now = import 'clock'
local Ejection = import 'ejections'
local Pool, compatible = import 'pools'
local setting = import 'settings'
local Swapping = import 'swapping'
local Worker, Profile, tokenizes = import 'workers'

local Placement = {}
local ABILITY = { yes = 3, unknown = 2, ['best-effort'] = 2, no = 1, other_weights = 0 }

local function of_model(by_model, model)
  return by_model and (by_model[model] or by_model[model .. ':latest'])
end

-- How surely this worker could continue the job's partial answer, as an ABILITY.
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

local function has_failed(worker, job)
  return job.state.failed_on and job.state.failed_on[worker.id]
end

-- Whether `other` is no worse a place to resume the job than `worker`, counting "may be able" as able.
function Placement.as_able(job, other, worker)
  if not Placement.has_output(job) then return true end
  local needed = math.min(Placement.ability_to_continue(job, worker), ABILITY.unknown)
  return Placement.ability_to_continue(job, other) >= needed
end

-- A job runs on a worker only if the next three rules allow it, and those of ejections.lua and swapping.lua.

-- A first retry goes to another worker at once. Any other waits out its backoff. A worker that has
-- failed the job then waits AVOID_FOR more, if another worker could take it.
local function backoff_allows(job, worker)
  local AVOID_FOR = 5000
  local state = job.state
  if not state.failed_on then return true end
  if not has_failed(worker, job) then return state.failure_streak == 1 or now >= state.retry_at end
  return now >= state.retry_at + AVOID_FOR or now >= state.retry_at and not Pool.has(job.spec.pool, function(other)
    return not has_failed(other, job) and Ejection.in_service(other, job) and Placement.as_able(job, other, worker)
  end)
end

-- A partial answer goes to the workers that can most surely continue it. A worker that only may be able
-- gets it if all the surer ones have failed the job, or are out of service.
local function continuation_allows(job, worker)
  if not Placement.has_output(job) then return true end
  local ability = Placement.ability_to_continue(job, worker)
  return ability == ABILITY.yes or not Pool.has(job.spec.pool, function(other)
    return Placement.ability_to_continue(job, other) > ability
      and (ability <= ABILITY.no or not has_failed(other, job) and Ejection.in_service(other, job))
  end)
end

-- A job that was running in three engine crashes may be their cause, or a bystander. Running such
-- suspects apart shows which. While a worker's engine survives them, it takes twice as many every 2 s.
-- That may bring the culprit back among them, so after a fourth crash a job has its last attempt alone.
local function isolation_allows(job, worker)
  local DOUBLES_EVERY = 2000
  local state = job.state
  if (state.crashes or 0) < 3 or worker.suspects == 0 then return true end
  if state.crashes > 3 and state.attempts + 1 >= job.spec.max_attempts then return false end
  return worker.suspects < 2 ^ math.floor((now - (worker.first_suspect or now)) / DOUBLES_EVERY)
end

local function allows(job, worker)
  return isolation_allows(job, worker) and backoff_allows(job, worker) and continuation_allows(job, worker)
    and (not worker.failure_runs or Ejection.allows(job, worker, Placement.as_able))
    and (not worker.swaps or Swapping.allows(job, worker))
end

local function best_free(job, role, wanted)
  Worker.sort()
  return Pool.first(job.spec.pool, KEY.free .. role, nil, function(worker)
    return Worker.has_slot(worker) and wanted(worker)
  end)
end

-- The slot that the job would have on this worker, if the rules allow one. A decode worker needs a
-- partner: the compatible prefill worker with the fewest prompt bytes in flight.
function Placement.slot_on(job, worker, rules)
  rules = rules or allows
  if not rules(job, worker) then return nil end
  if worker.role == 'mixed' then return { worker = worker } end
  local prefill = best_free(job, 'prefill', function(other) return compatible(other, worker) and rules(job, other) end)
  return prefill and { worker = worker, prefill = prefill }
end

local function best_slot(job, role, rules)
  local MAX_TOKENIZING = 4
  local slot
  if not tokenizes(job.spec.pool) then
    best_free(job, role, function(worker)
      slot = Placement.slot_on(job, worker, rules)
      return slot
    end)
  elseif role == 'mixed' then -- any worker will do, even a full one
    Pool.has(job.spec.pool, function(worker)
      slot = worker.role == role and (worker.tokenizing or 0) < MAX_TOKENIZING and Placement.slot_on(job, worker, rules)
      return slot
    end)
  end
  return slot
end

-- Prefers the worker that has the prompt's prefix cached to `slot`. The job's own cache is worth a
-- busier worker and a short wait. A shared one is worth neither.
local function prefer_cached(job, slot)
  local MAX_WAITING = 16 -- per pool, since every dispatch looks at each of them
  local cached, own = Affinity.find(job)
  local pool = job.spec.pool
  local usable = Worker.ready(cached) and cached.role == 'mixed' and Pool.served_by(pool, cached.id)
  if not (usable and allows(job, cached)) then return slot end
  if Worker.has_slot(cached) then
    local about_as_idle = cached.running <= 1.25 * slot.worker.running + 1 and Swapping.has_model_loaded(job, cached)
      and not slot.worker.trial_due
    return (own or about_as_idle) and { worker = cached } or slot
  end
  local waits = own and now < job.state.submitted + setting('warm_wait') * 1000
    and (job.state.ahead or call('ZCARD', KEY.ahead .. pool) < MAX_WAITING)
  return not waits and slot or nil, waits
end

-- A pair if one is free; else a mixed worker, preferring a loaded model and then a cached prefix.
-- With no slot, also whether the job chose to wait for its cache.
function Placement.find_slot(job)
  local slot = best_slot(job, 'decode', allows) or best_slot(job, 'mixed', allows)
  if not slot or slot.prefill or tokenizes(job.spec.pool) or setting('policy') ~= 'fastest' then return slot end
  if not (slot.worker.trial_due or Swapping.has_model_loaded(job, slot.worker)) then
    local function loaded_and_allowed(_, worker)
      return Swapping.has_model_loaded(job, worker) and allows(job, worker)
    end
    slot = best_slot(job, 'mixed', loaded_and_allowed) or slot
  end
  return prefer_cached(job, slot)
end

-- The best slot for a running job, other than on its own worker.
function Placement.find_slot_elsewhere(job)
  local function elsewhere(_, worker) return worker.id ~= job.state.worker and allows(job, worker) end
  return best_slot(job, 'decode', elsewhere) or best_slot(job, 'mixed', elsewhere)
end

-- Whether the job's pool has a free slot that a job behind this one might take.
function Placement.has_room(job)
  local function open_to_pool(_, worker)
    local run = Ejection.of(worker, job)
    local awaits_trial = run and job.state.ahead and Ejection.trial_due(worker, run)
    return (awaits_trial or Ejection.allows(job, worker, Placement.as_able)) and Swapping.allows(job, worker)
  end
  return best_slot(job, 'mixed', open_to_pool) or best_slot(job, 'decode', open_to_pool)
end

return Placement, ABILITY
