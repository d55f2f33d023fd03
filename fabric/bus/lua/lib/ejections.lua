-- Which jobs a worker may get for a model that is out of service there. outliers.lua takes models out.
-- A worker keeps a `FailureRun` for each model that has failed a job since it last served one.
local KEY = import 'schema'
local call = import 'base'
local now = import 'clock'
local Pool, model_of = import 'pools'
local tokenizes = import 'workers'

local Ejection = {}

-- The worker's `FailureRun` for the job's model, if that model is out of service.
function Ejection.of(worker, job)
  local run = worker.failure_runs and worker.failure_runs[model_of(job.spec.model)]
  return run and run.ejected_at and now < (run.paused_until or math.huge) and run
end

-- Whether jobs can count on the worker. One that asked for a short pause will soon be back.
function Ejection.in_service(worker, job)
  local run = Ejection.of(worker, job)
  return not run or run.paused_until ~= nil
end

function Ejection.trial_due(worker, run)
  if not run.trial_at or now < run.trial_at then return false end
  return not run.trial or call('HEXISTS', KEY.running .. worker.id, run.trial) == 0
end

-- A trial job must have nothing to lose, and a failure must say something of the engine. So it has not
-- failed before, runs the model, and may run twice. If no such job comes for long, the model must still get back.
local function suits_trial(job, run)
  local ANY_JOB_AFTER = 60000
  if job.state.failed_on or job.state.resume ~= 'restart' or tokenizes(job.spec.pool) then return false end
  return job.spec.max_attempts > 1 or now >= run.trial_at + ANY_JOB_AFTER
end

-- An ejected model takes a trial job when one is due. It takes any job that no worker in service is
-- `as_able` to run, so that callers get an answer or the engine's error (Envoy's panic mode).
function Ejection.allows(job, worker, as_able)
  local run = Ejection.of(worker, job)
  if not run then return true end
  if run.paused_until then return false end
  if Ejection.trial_due(worker, run) and suits_trial(job, run) then return true end
  return not Pool.has(job.spec.pool, function(other)
    return Ejection.in_service(other, job) and as_able(job, other, worker)
  end)
end

function Ejection.note_assigned(job, worker)
  local run = Ejection.of(worker, job)
  if run then run.trial = job.id end
  worker.trial_due = nil
end

return Ejection
