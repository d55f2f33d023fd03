-- Every change of a job's phase:   queued --assign--> running --finish--> done, failed, cancelled
--                                     ^------requeue------'
-- Only `assign` sets a job's attempt token and only `release` clears it. That is the fence: a write
-- that names any other attempt changes nothing.
local CONST, KEY, PACK = import 'schema'
local call, guard, replication_id = import 'base'
local Affinity = import 'affinity'
local now, stamp = import 'clock'
local Ejection = import 'ejections'
local Fallback = import 'fallback'
local History = import 'history'
local Job = import 'jobs'
local Journal = import 'journal'
local Lane = import 'lanes'
local Output = import 'output'
local Pool = import 'pools'
local Quotas = import 'quotas'
local setting = import 'settings'
local Swapping = import 'swapping'
local Worker, Profile, tokenizes = import 'workers'

local Lifecycle = {}
local RANK_WIDTH = 13 -- a job's `preemption_rank` is this many digits followed by its id

-- The Redis server. Its id changes with a restart or a failover, either of which may have lost writes.
-- The sweep updates it.
local Server = { id = string.sub(replication_id or '', 1, 8) }

-- Files a worker in the shard's index under the lowest priority of its preemptible jobs.
function Lifecycle.index_preemptible(worker)
  local lowest = call('ZRANGE', KEY.preemptible_jobs .. worker, 0, 0, 'WITHSCORES')[2]
  if lowest then
    call('ZADD', KEY.preemptible_workers, lowest, worker)
  else
    call('ZREM', KEY.preemptible_workers, worker)
  end
end

function Lifecycle.set_preemptible(job, preemptible)
  local state, key = job.state, KEY.preemptible_jobs .. job.state.worker
  if preemptible then
    -- The next engine must prefill the output so far, so the job that began last loses least.
    state.preemption_rank = string.format('%013.0f', 1e13 - (job.size > 0 and state.started or now)) .. job.id
    call('ZADD', key, job.spec.priority, state.preemption_rank)
  else
    call('ZREM', key, state.preemption_rank)
    state.preemption_rank = nil
  end
  Lifecycle.index_preemptible(state.worker)
  Job.save(job)
end

-- Starts a new attempt in `slot`. With `inline`, the job travels in the command, and counts as started.
function Lifecycle.assign(job, slot, inline)
  local state, worker, prefill = job.state, slot.worker, slot.prefill
  if state.fallback_group then Fallback.unwatch(job) end
  Lane.assign(job, worker.id)
  Pool.count(job.spec.pool, -1, 1)
  job.attempt, state.server = stamp() .. string.sub(worker.id, 1, 4), Server.id
  state.phase, state.began, state.started, state.base = 'running', now, state.started or now, job.size
  state.worker, state.worker_name, state.provider = worker.id, worker.name, worker.provider
  Worker.occupy(worker.id, job, 1)
  Affinity.record(job, worker)
  if worker.failure_runs then Ejection.note_assigned(job, worker) end
  if worker.swaps then Swapping.note_assigned(job, worker) end
  if prefill then
    state.prefill = prefill.id
    state.pair = { prefill = Profile.get(prefill.id).peer, decode = Profile.get(worker.id).peer }
    state.awaits_prefill = Profile.get(worker.id).prefill_first
    Worker.occupy(prefill.id, job, 1)
    if prefill.failure_runs then Ejection.note_assigned(job, prefill) end
    Worker.command(prefill.id, 'run', job)
  end
  if inline then Job.count_attempt(job) end
  if not state.awaits_prefill then Worker.command(worker.id, 'run', job, inline) end
  if job.spec.preemptible and (state.yields or 0) < setting('max_yields') and not tokenizes(job.spec.pool) then
    Lifecycle.set_preemptible(job, true)
  end
  Job.save(job)
end

-- Frees the prefill worker of a pair, and keeps its `handoff` for the decode worker.
function Lifecycle.end_prefill(job, handoff)
  local state = job.state
  Worker.occupy(state.prefill, job, -1)
  call('HSET', job.key, 'handoff', handoff)
  if state.awaits_prefill then Worker.command(state.worker, 'run', job) end
  state.prefill, state.awaits_prefill = nil, nil
  Job.save(job)
end

-- Fences the attempt out of its worker's journal, and keeps what it wrote there if that is `wanted`.
-- Neither is needed when the worker itself reported the attempt's end, since it folded its output first.
local function leave_journal(job, wanted)
  if not job.compact or job.reporter == job.state.worker then return end
  Journal.move_epoch(job)
  if wanted and not job.discarded then
    guard(nil, Journal.fold, job)
  else
    job.tokens = guard(nil, Journal.tokens, job)
  end
end

-- Frees the attempt's slots, and stops it on every worker but the one that reported its end.
local function release(job)
  local state = job.state
  if state.preemption_rank then Lifecycle.set_preemptible(job, false) end
  for _, id in ipairs({ state.worker, state.prefill }) do
    Worker.occupy(id, job, -1)
    if id ~= job.reporter then Worker.command(id, 'stop', job) end
  end
  if state.pair then call('HDEL', job.key, 'handoff') end
  job.attempt, job.reporter = '', nil
  state.worker, state.prefill, state.pair, state.awaits_prefill, state.counted = nil, nil, nil, nil, nil
end

-- Ends the job. `result` is the worker's report on the last attempt, if there is one: its
-- `FlushMetadata`, plus the packed `head` and `upstream_error`.
function Lifecycle.finish(job, phase, code, reason, result)
  local spec, state = job.spec, job.state
  result = result or {}
  local outcome = table.concat({ PACK.JobResult {
    state = phase, code = code, reason = reason, model = spec.model,
    worker = state.worker_name or '', provider = state.provider or '', attempts = state.attempts,
    waited = ((state.started or now) - state.submitted) / 1000,
    input_tokens = result.input_tokens or 0, output_tokens = result.output_tokens or 0,
    upstream_error = result.upstream_error,
  } })
  if state.phase == 'running' then leave_journal(job, spec.keep > 0 or job.readers ~= '') end
  Output.close(job, outcome, result.head)

  if state.phase == 'running' then
    release(job)
    Pool.count(spec.pool, 0, -1)
  else
    Pool.count(spec.pool, -1, 0)
  end
  if state.fallback_group then Fallback.unwatch(job) end
  Lane.remove(job)
  call('ZREM', KEY.due, job.id)
  if spec.quota and call('HINCRBY', KEY.quotas, spec.quota, -1) <= 0 then call('HDEL', KEY.quotas, spec.quota) end
  state.phase, state.ended = phase, now
  if phase ~= 'done' then state.code, state.reason = code, reason end
  guard(nil, History.add, job, result)

  -- A kept job that did not succeed keeps its body too, so that it can be retried.
  if phase == 'done' or spec.keep == 0 then call('DEL', KEY.body .. job.id) end
  if spec.idempotency_hash then
    call('PEXPIRE', KEY.idempotency .. spec.idempotency_hash, phase == 'done' and spec.keep or 0)
  end
  local awaited = state.callers or job.readers ~= ''
  local lifetime = math.max(spec.keep, awaited and math.ceil(setting('caller_grace') * 1000) or 0)
  job.expires = lifetime > 0 and now + lifetime or 0
  Quotas.keep(job)
  Job.save(job)
end

-- Makes a finished job expire sooner: at this time, or with 0 now. Its idempotency key is free at once.
function Lifecycle.forget(job, at)
  local idempotency = job.spec.idempotency_hash and KEY.idempotency .. job.spec.idempotency_hash
  if idempotency and call('GET', idempotency) == job.id then call('DEL', idempotency) end
  job.expires = at
  call('ZREM', KEY.kept, job.id)
  Quotas.keep(job)
  Job.save(job)
end

-- Puts a running job back, ahead of its lane. The attempt counts toward max_attempts only if `blamed`.
-- `lost` says that its worker is gone, and so will not log the attempt itself.
function Lifecycle.requeue(job, reason, blamed, lost)
  local state = job.state
  leave_journal(job, true)
  state.failed_attempts = state.failed_attempts or {}
  table.insert(state.failed_attempts, {
    worker = state.worker_name, began = state.began / 1000, ended = now / 1000, reason = reason,
    delivered = job.spec.streamed and job.size or 0, lost = lost or nil, model = job.spec.name and job.spec.model,
  })
  if #state.failed_attempts > 20 then table.remove(state.failed_attempts, 1) end
  if state.counted and not blamed then state.attempts = state.attempts - 1 end
  release(job)
  if tonumber(job.tokens or 0) > 0 then
    state.earlier_tokens, job.tokens = (state.earlier_tokens or 0) + job.tokens, '0'
    call('HSET', job.key, 'tokens', 0)
  end
  if not job.spec.streamed and job.size > 0 then Output.clear(job) end
  state.phase, state.suspect = 'queued', (state.crashes or 0) >= 2 or nil
  Pool.count(job.spec.pool, 1, -1)
  Lane.put_ahead(job)
  if job.spec.fallback_pools then Fallback.watch(job) end
  Job.save(job)
end

-- Ends a job whose attempt was cut short, if it cannot be resumed or need not be. Returns whether it did.
function Lifecycle.finish_unless_resumable(job, reason, out_of_attempts, result)
  local state = job.state
  if state.resume == 'finished' then
    -- The closing events get an attempt token of their own. A reader may hold other bytes that the
    -- worker wrote at these offsets and Redis lost, and must not take the two for the same.
    local attempt = job.attempt
    job.attempt = stamp() .. '0000'
    Output.append(job, job.size, state.trailer or '', job.tokens, '')
    job.attempt = attempt
    Lifecycle.finish(job, 'done', '', '', result)
  elseif (state.resume == 'never' and not state.needs) or (out_of_attempts and state.resume ~= 'restart') then
    local why = out_of_attempts and 'no attempts are left' or 'what was delivered cannot be continued'
    reason = 'The answer broke off (' .. reason .. ') and ' .. why .. '. Send the request again.'
    Lifecycle.finish(job, 'failed', 'stream_interrupted', reason, result)
  elseif out_of_attempts then
    reason = 'Gave up after ' .. state.attempts .. ' attempt(s). On the last, ' .. reason
    Lifecycle.finish(job, 'failed', 'engine_error', reason, result)
  end
  return state.phase ~= 'running'
end

-- Ends a job whose request an engine refused. Its caller gets the engine's own error, if `result` has one.
function Lifecycle.reject(job, result)
  Lifecycle.finish(job, 'failed', 'engine_error', 'The request was refused: ' .. result.reason, result)
end

-- The attempt failed on this worker: retries the job, falls back, or ends it. For `result.kind`, see
-- `AttemptResult` in fabric/jobs.py. For `result.verdict`, see `Outliers.judge`.
function Lifecycle.fail(job, worker, result)
  local state = job.state
  -- Until their fourth crash, suspects may share a worker: see `isolation_allows` in placement.lua. Any of
  -- them may be the cause of a crash that they share, so that attempt is not counted.
  local shared = result.kind == 'crashed' and state.suspect and state.crashes < 4
    and (Worker.get(worker).suspects_shared_at or 0) >= state.began
  local excused, final = result.verdict == 'excused', result.verdict == 'final'
  local blamed = state.counted and result.kind ~= 'unreachable' and not (shared or excused)
  local out_of_attempts = final or blamed and state.attempts - (state.earlier_attempts or 0) >= job.spec.max_attempts
  local lost = result.lost and worker == state.worker
  local may_repeat = job.spec.max_attempts > 1 or final -- an engine that refused the job did not run it
  local fallback = out_of_attempts and may_repeat and job.spec.fallback_pools and Fallback.choose(job)
  if fallback then
    Lifecycle.requeue(job, result.reason, blamed, lost)
    return Fallback.move(job, fallback, 'failed every attempt', true)
  end
  if final and state.resume == 'restart' then return Lifecycle.reject(job, result) end
  if Lifecycle.finish_unless_resumable(job, result.reason, out_of_attempts, result) then return end

  local progressed = job.size > state.base
  local streak = progressed and 1 or (state.failure_streak or 0) + 1
  -- An excused attempt lengthens the backoff only if that worker had failed the job before.
  if excused and streak > 1 and not state.failed_on[worker] then streak = streak - 1 end
  state.failure_streak, state.retry_at = streak, now + math.min(250 * 2 ^ (streak - 1), 8000)
  state.failed_on = not progressed and (excused or streak < 8) and state.failed_on or {}
  state.failed_on[worker] = true
  if result.kind == 'crashed' then state.crashes = (state.crashes or 0) + 1 end
  Lifecycle.requeue(job, result.reason, blamed, lost)
  if state.attempts == 0 and state.started == state.began then -- it has not run yet, so its queue timeout applies
    state.started = nil
    call('ZADD', KEY.due, 'LT', Lifecycle.deadline(job), job.id)
  end
end

-- When the job must end unless something changes, and the name of that limit. `seen` is when a reader
-- was last heard from. Without it, the limit on going unread is left out.
function Lifecycle.deadline(job, seen)
  local spec, state = job.spec, job.state
  local at, limit = state.submitted + spec.timeout, 'timeout'
  if spec.queue_timeout and not state.started and spec.queue_timeout < spec.timeout then
    at, limit = state.submitted + spec.queue_timeout, 'queue_timeout'
  end
  local linger = state.callers and setting('caller_grace') * 1000 or spec.linger
  if linger and seen then
    local abandoned = math.ceil(seen + linger + (job.readers == '' and 0 or CONST.READER_POLL))
    if abandoned < at then at, limit = abandoned, 'linger' end
  end
  return at, limit
end

-- Ends the job if it is past its deadline. Otherwise returns the deadline.
function Lifecycle.enforce_deadline(job, seen)
  local at, limit = Lifecycle.deadline(job, seen)
  if at > now then return at end
  if limit == 'linger' then
    Lifecycle.finish(job, 'cancelled', 'job_cancelled', 'The job was cancelled because nobody was reading it.')
    return nil
  end
  local waiting = job.state.phase == 'running' and 'worker ' .. job.state.worker_name .. ' to finish'
    or Lifecycle.waiting_for(job)
  Lifecycle.finish(job, 'failed', 'job_timeout', string.format(
    'Timed out after %g s waiting for %s. See `fabric status`, or raise `%s`.', job.spec[limit] / 1000, waiting, limit
  ))
end

-- What a queued job waits for, in words for its caller.
function Lifecycle.waiting_for(job)
  local spec = job.spec
  local served, half_a_pair = Pool.has(spec.pool, function() return true end)
  if served then
    return (job.state.retry_at or 0) > now and "a retry's backoff" or 'a free slot for model ' .. spec.model
  end
  if half_a_pair then return 'a compatible partner for a prefill or decode worker of model ' .. spec.model end
  local capabilities = spec.requires and ' with ' .. table.concat(spec.requires, ', ') or ''
  return 'a ready worker' .. capabilities .. ' that serves ' .. spec.route .. ' for model ' .. spec.model
end

return Lifecycle, Server, RANK_WIDTH
