-- Every change of a job's phase:   queued --assign--> running --finish--> done, failed, cancelled
--                                     ^------requeue------'
-- Only `assign` sets a job's attempt and only `unseat` clears it. That is the fence: a write that
-- names any other attempt changes nothing.
--
-- preemptible:WORKER   sorted set of its jobs that may yield, by priority and then by least to lose
-- preemptible          sorted set of workers by the lowest priority among those
-- once:HASH            the job that an idempotency key stands for
-- quotas               hash: name -> unfinished jobs
--#include pools
--#include lanes
--#include output
--#include warmth

local Life = {}

function Life.set_preemptible(job, preemptible)
  local state, key = job.state, P .. 'preemptible:' .. job.state.worker
  if preemptible then
    -- Text so far must be read again by the next engine, so the job that began last loses least.
    state.stake = string.format('%013.0f', 1e13 - (job.size > 0 and state.started or now)) .. job.id
    call('ZADD', key, job.spec.priority, state.stake)
  else
    call('ZREM', key, state.stake)
    state.stake = nil
  end
  local lowest = call('ZRANGE', key, 0, 0, 'WITHSCORES')[2]
  if lowest then
    call('ZADD', P .. 'preemptible', lowest, state.worker)
  else
    call('ZREM', P .. 'preemptible', state.worker)
  end
  Job.save(job)
end

-- With a `brief` in its order, the worker starts the attempt without asking.
function Life.assign(job, seat, brief)
  local state, worker, prefill = job.state, seat.worker, seat.prefill
  Lane.give(job, worker.id)
  Pool.count(job.spec.pool, -1, 1)
  job.attempt, state.server = stamp() .. string.sub(worker.id, 1, 4), this_server()
  state.phase, state.began, state.started, state.base = 'running', now, state.started or now, job.size
  state.worker, state.worker_name, state.provider = worker.id, worker.name, worker.provider
  Worker.occupy(worker, job, 1)
  Warmth.note(job, worker)
  if prefill then
    state.prefill = prefill.id
    state.pair = { prefill = Profile.get(prefill.id).peer, decode = Profile.get(worker.id).peer }
    state.awaits_prefill = Profile.get(worker.id).prefill_first
    Worker.occupy(prefill, job, 1)
    Worker.tell(prefill.id, 'run', job.id, job.attempt)
  end
  if brief then Job.start(job) end
  if not state.awaits_prefill then Worker.tell(worker.id, 'run', job.id, job.attempt, brief) end
  if job.spec.preemptible and (state.yields or 0) < setting('max_yields') then Life.set_preemptible(job, true) end
  Job.save(job)
end

function Life.end_prefill(job, handoff)
  local state = job.state
  Worker.occupy(Worker.get(state.prefill), job, -1)
  call('HSET', job.key, 'handoff', handoff)
  if state.awaits_prefill then Worker.tell(state.worker, 'run', job.id, job.attempt) end
  state.prefill, state.awaits_prefill = nil, nil
  Job.save(job)
end

-- Gives back the attempt's slots, and stops it everywhere but on the worker that reported its end.
local function unseat(job)
  local state = job.state
  if state.stake then Life.set_preemptible(job, false) end
  for _, id in ipairs({ state.worker, state.prefill }) do
    Worker.occupy(Worker.get(id), job, -1)
    if id ~= job.reporter then Worker.tell(id, 'stop', job.id, job.attempt) end
  end
  if state.pair then call('HDEL', job.key, 'handoff') end
  job.attempt, job.reporter = '', nil
  state.worker, state.prefill, state.pair, state.awaits_prefill, state.counted = nil, nil, nil, nil, nil
end

-- `ending` has what the worker said of the last attempt: token counts, and the engine's refusal.
function Life.finish(job, phase, code, reason, ending)
  local spec, state = job.spec, job.state
  ending = ending or {}
  local outcome = '\155' .. cmsgpack.pack(
    phase, code, reason, spec.model, state.worker_name or '', state.provider or '', state.attempts,
    ((state.started or now) - state.submitted) / 1000, ending.input_tokens or 0, ending.output_tokens or 0
  ) .. (ending.refusal or '\192')
  call('HSET', job.key, 'outcome', outcome)
  Output.announce(job, job.size, '', ending.head, outcome)

  if state.phase == 'running' then
    unseat(job)
    Pool.count(spec.pool, 0, -1)
  else
    Pool.count(spec.pool, -1, 0)
  end
  Lane.remove(job)
  call('ZREM', P .. 'due', job.id)
  if spec.quota and call('HINCRBY', P .. 'quotas', spec.quota, -1) <= 0 then call('HDEL', P .. 'quotas', spec.quota) end
  state.phase, state.ended = phase, now
  if phase ~= 'done' then state.code, state.reason = code, reason end

  -- A kept job that did not succeed keeps its body too, so that it can be retried.
  if phase == 'done' or spec.keep == 0 then call('DEL', P .. 'body:' .. job.id) end
  if spec.once then call('PEXPIRE', P .. 'once:' .. spec.once, phase == 'done' and spec.keep or 0) end
  if spec.keep > 0 then call('ZADD', P .. 'kept', now + spec.keep, job.id) end
  local awaited = state.callers or job.readers ~= ''
  job.expires = now + math.max(spec.keep, awaited and math.ceil(setting('caller_grace') * 1000) or 0)
  Job.save(job)
end

-- Puts a running job back, ahead of its lane. Unless `blamed`, the attempt is not held against it.
-- It is `lost` if its worker cannot tell of it.
function Life.requeue(job, reason, blamed, lost)
  local state = job.state
  state.setbacks = state.setbacks or {}
  table.insert(state.setbacks, {
    worker = state.worker_name, began = state.began / 1000, ended = now / 1000, reason = reason,
    delivered = job.spec.streamed and job.size or 0, lost = lost or nil,
  })
  if #state.setbacks > 20 then table.remove(state.setbacks, 1) end
  if state.counted and not blamed then state.attempts = state.attempts - 1 end
  unseat(job)
  if not job.spec.streamed and job.size > 0 then Output.clear(job) end
  state.phase, state.suspect = 'queued', (state.crashes or 0) >= 2 or nil
  Pool.count(job.spec.pool, 1, -1)
  Lane.put_ahead(job)
  Job.save(job)
end

-- Ends a job whose attempt was cut short, if it cannot or need not go on. Returns whether it did.
function Life.finish_unless_resumable(job, reason, out_of_attempts, ending)
  local state = job.state
  if state.resume == 'finished' then
    local attempt = job.attempt
    job.attempt = stamp() .. '0000' -- these are not the worker's bytes, of which a reader may have more
    Output.append(job, job.size, state.closing or '', '')
    job.attempt = attempt
    Life.finish(job, 'done', '', '', ending)
  elseif (state.resume == 'never' and not state.needs) or (out_of_attempts and state.resume ~= 'restart') then
    local why = out_of_attempts and 'no attempts are left' or 'what was delivered cannot be continued'
    reason = 'The answer broke off (' .. reason .. ') and ' .. why .. '. Send the request again.'
    Life.finish(job, 'failed', 'stream_interrupted', reason, ending)
  elseif out_of_attempts then
    reason = 'Gave up after ' .. state.attempts .. ' attempt(s). On the last, ' .. reason
    Life.finish(job, 'failed', 'engine_error', reason, ending)
  end
  return state.phase ~= 'running'
end

-- The attempt failed on worker `culprit`. `ending.kind` says how: see `Ending` in fabric/jobs.py.
function Life.fail(job, culprit, ending)
  local state = job.state
  -- Suspects first run side by side. If the engine crashes again, any of them may be the cause, so
  -- that attempt is free, and from then on they run apart.
  local crowded = ending.kind == 'crashed' and state.crashes == 2 and (Worker.get(culprit).crowded or 0) >= state.began
  local blamed = state.counted and ending.kind ~= 'unreachable' and not crowded
  local out_of_attempts = blamed and state.attempts >= job.spec.max_attempts
  if Life.finish_unless_resumable(job, ending.reason, out_of_attempts, ending) then return end

  state.streak = job.size > state.base and 1 or (state.streak or 0) + 1
  state.retry_at = now + math.min(250 * 2 ^ (state.streak - 1), 8000)
  state.failed_on = state.streak > 1 and state.streak < 8 and state.failed_on or {}
  state.failed_on[culprit] = true
  if ending.kind == 'crashed' then state.crashes = (state.crashes or 0) + 1 end
  Life.requeue(job, ending.reason, blamed, ending.lost and culprit == state.worker)
  if state.attempts == 0 and state.started == state.began then -- it has yet to run, so its queue timeout holds
    state.started = nil
    call('ZADD', P .. 'due', 'LT', Job.due(job), job.id)
  end
end

-- Ends the job if it is past a limit; else returns when it next may be. With no `seen`, the time
-- at which a reader was last heard from, its readers are not looked into.
function Life.enforce(job, seen)
  local at, limit = Job.due(job, seen)
  if at > now then return at end
  local spec = job.spec
  if limit == 'linger' then
    Life.finish(job, 'cancelled', 'job_cancelled', 'The job was cancelled because nobody was reading it.')
    return nil
  end
  local waiting = job.state.phase == 'running' and 'worker ' .. job.state.worker_name .. ' to finish'
    or Life.waiting_for(job)
  Life.finish(job, 'failed', 'job_timeout', string.format(
    'Timed out after %g s waiting for %s. See `fabric status`, or raise `%s`.', spec[limit] / 1000, waiting, limit
  ))
end

function Life.waiting_for(job)
  local spec = job.spec
  local served, half_a_pair = Pool.has(spec.pool, function() return true end)
  if served then
    return (job.state.retry_at or 0) > now and "a retry's backoff" or 'a free slot for model ' .. spec.model
  end
  if half_a_pair then return 'a compatible partner for a prefill or decode worker of model ' .. spec.model end
  local capabilities = spec.requires and ' with ' .. table.concat(spec.requires, ', ') or ''
  return 'a ready worker' .. capabilities .. ' that serves ' .. spec.route .. ' for model ' .. spec.model
end
