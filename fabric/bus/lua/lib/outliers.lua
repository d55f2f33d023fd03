-- Outlier detection: ejects a model of an engine when it fails what other engines do not.
--
-- A failure alone proves nothing, since engines answer some bad input with a 500. It is confirmed when
-- another engine serves the same job, and withdrawn when another fails it too. Any success ends the run.
-- Scripts import this only once something has failed, so a healthy fleet does not pay for it.
local now = import 'clock'
local Ejection = import 'ejections'
local Job = import 'jobs'
local Placement = import 'placement'
local Pool, model_of = import 'pools'
local Worker, tokenizes = import 'workers'

local Outliers = {}
local CONFIRMED_TO_EJECT = 3
local FIRST_BACKOFF, MAX_BACKOFF = 1000, 30000 -- between trial jobs
local MAX_PAUSE = 60000 -- a longer Retry-After is not waited out
local MAX_REFUSALS = 8 -- how many engines may refuse a job before its caller is told

local function run_of(worker, job)
  return worker and worker.failure_runs and worker.failure_runs[model_of(job.spec.model)]
end

local function set_run(worker, model, run)
  local runs = worker.failure_runs or {}
  runs[model] = run
  worker.failure_runs = next(runs) and runs or nil
  Worker.put(worker.id, worker)
end

local function eject(run, reason)
  if run.ejected_at then return end
  run.ejected_at, run.reason, run.backoff, run.trial_at = now, reason, FIRST_BACKOFF, now + FIRST_BACKOFF
end

-- The job was served, so it was not the job's fault that other engines failed it.
local function confirm_failures(job, worker)
  for id in pairs(job.state.failed_on or {}) do
    local other = id ~= worker.id and Worker.get(id)
    local run = run_of(other, job)
    if run then
      run.confirmed = run.confirmed + 1
      if run.confirmed >= CONFIRMED_TO_EJECT then
        eject(run, 'it failed jobs that another engine then served. ' .. run.reason)
      end
      Worker.put(id, other)
    end
  end
end

-- The job has failed on a second engine, so it is probably the job that is bad.
local function withdraw_failure(job, worker)
  local first = job.state.held_against and Worker.get(job.state.held_against)
  local run = first ~= worker and run_of(first, job)
  if not run then return end
  job.state.held_against, run.count = nil, run.count - 1
  local cleared = run.count <= 0 and run.confirmed == 0 and not run.paused_until
  set_run(first, model_of(job.spec.model), not cleared and run or nil)
end

-- While the good engines are busy, failed jobs wait in the queue and confirm nothing. So a long run of
-- failures is enough to eject, if another engine has no such run.
local function stands_out(job, worker, run)
  local limit = worker.max_failures
  return limit and run.count >= limit and Pool.has(job.spec.pool, function(other)
    local its = run_of(other, job)
    return not its or not its.ejected_at and its.count < limit / 2
  end)
end

-- `refused` says that the engine refuses every job, and `pause` for how long it asked to be left alone.
local function add_failure(job, worker, reason, refused, pause)
  local run = run_of(worker, job)
  if not run or now >= (run.paused_until or math.huge) then run = { count = 0, confirmed = 0 } end
  set_run(worker, model_of(job.spec.model), run)
  job.state.held_against, run.count = worker.id, run.count + 1
  if run.trial == job.id then
    run.backoff = math.min(2 * run.backoff, MAX_BACKOFF)
    run.trial, run.trial_at = nil, now + run.backoff
  end
  if not run.ejected_at then run.reason = reason end
  if pause > 0 then reason = string.format('it asked for a pause of %.0f s. %s', pause / 1000, reason) end
  if refused then
    eject(run, reason)
    run.confirmed = run.confirmed + 1 -- no other engine need confirm a refusal
    if pause > 0 then run.trial_at = now + MAX_PAUSE end
  elseif pause > 0 then
    eject(run, reason)
    run.trial_at, run.paused_until = nil, math.max(run.paused_until or 0, now + pause)
  elseif stands_out(job, worker, run) then
    eject(run, string.format('it failed %d jobs in a row, unlike other engines. %s', run.count, reason))
  end
end

-- Whether another worker could have the job, given `wanted(it is in service, it has not failed the job)`.
local function has_other(job, worker, wanted)
  local failed_on = job.state.failed_on or {}
  return Pool.has(job.spec.pool, function(other)
    return other ~= worker and wanted(Ejection.in_service(other, job), not failed_on[other.id])
      and Placement.as_able(job, other, worker)
  end)
end

local function both(a, b) return a and b end
local function either(a, b) return a or b end

local function judge_failure(job, worker, result)
  local failed_on, pause = job.state.failed_on or {}, math.ceil((result.retry_after or 0) * 1000)
  local refused = result.kind == 'denied' or pause > MAX_PAUSE
  local on_trial = (Ejection.of(worker, job) or {}).trial == job.id
  local first_of_job = not next(failed_on) or job.size > job.state.base
  if refused or pause > 0 or first_of_job and not tokenizes(job.spec.pool) then
    add_failure(job, worker, result.reason, refused, pause)
  else
    withdraw_failure(job, worker)
  end

  if refused or result.kind == 'not_found' then -- the engine did not run it, so any job may move
    local tried = 1
    for _ in pairs(failed_on) do tried = tried + 1 end
    return tried < MAX_REFUSALS and has_other(job, worker, refused and either or both) and 'excused' or 'final'
  end
  -- A crash counts even on an ejected engine, or a job that causes crashes would visit every engine.
  local in_doubt = on_trial or result.kind == 'failed' and (Ejection.of(worker, job) or failed_on[worker.id])
  return in_doubt and job.spec.max_attempts > 1 and has_other(job, worker, both) and 'excused' or nil
end

-- Takes the `result` of an attempt on this worker as evidence. Returns what a failure means for the job:
--   'excused'  the attempt does not count, since the engine is in doubt and another can have the job
--   'final'    the engine would only refuse it again, and no other is left
--   nil        an ordinary failed attempt
function Outliers.judge(job, worker, result)
  local NO_EVIDENCE = { rejected = true, interrupted = true, unreachable = true }
  if NO_EVIDENCE[result.kind] then return nil end
  if result.kind ~= 'done' then return judge_failure(job, worker, result) end
  if tokenizes(job.spec.pool) then return nil end -- a tokenizer says nothing of its model
  local run = run_of(worker, job)
  -- A job that began before the ejection says nothing of whether the engine has recovered.
  if run and job.state.began >= (run.ejected_at or 0) then set_run(worker, model_of(job.spec.model), nil) end
  if not result.prefill then confirm_failures(job, worker) end
end

-- Runs with each heartbeat. It returns a model to service once its pause is over or its trial job is
-- streaming, which may be long before that job ends.
function Outliers.review(worker)
  if worker.state == 'unhealthy' then worker.failure_runs = nil end -- health checks decide its return
  for model, run in pairs(worker.failure_runs or {}) do
    local trial = run.trial and Job.get(run.trial)
    local streams = trial and trial.state.worker == worker.id and trial.size > trial.state.base
      and Placement.has_output(trial)
    if streams or now >= (run.paused_until or math.huge) then
      set_run(worker, model, nil)
    elseif Ejection.trial_due(worker, run) then
      worker.trial_due = true
    end
  end
end

return Outliers
