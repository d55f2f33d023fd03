#!lua flags=allow-oom
-- A worker fetches attempts that it was assigned. Each now counts toward max_attempts.
-- params: worker, attempts = {{job, attempt}, ...}
-- reply:  for each, nil if it is not this worker's to run now; else {spec, AttemptInfo, body, handoff}.
--         A large body is nil, to be fetched outside a script.
local KEY = import 'schema'
local call, params, report, guard, reply, BATCH, INLINE = import 'base'
local commit = import 'dispatch'
local Job = import 'jobs'
local Lifecycle, Server = import 'lifecycle'
local woken = import 'workers'

local function start(id, attempt)
  local job = Job.get(id)
  if not job and call('HEXISTS', KEY.running .. params.worker, id) == 1 then
    report(id, "the job's record is missing")
  end
  if not job or job.attempt ~= attempt then return nil end
  local state = job.state
  if params.worker == state.worker then
    if state.awaits_prefill then return nil end
    -- The attempt has run before. Running it again would put different bytes under the same token.
    if job.size > state.base then
      Lifecycle.fail(job, params.worker, { kind = 'failed', reason = 'Redis lost the end of the attempt' })
      return nil
    end
  elseif params.worker ~= state.prefill then
    return nil
  end
  -- The attempt was assigned on another Redis server. It may have run there, and readers may hold
  -- output that this server never got, so the job needs a new attempt token.
  if state.server ~= Server.id then
    Lifecycle.requeue(job, 'Redis was replaced before the attempt started')
    return nil
  end
  Job.count_attempt(job)
  local body = KEY.body .. id
  return {
    call('HGET', job.key, 'spec'),
    cjson.encode({
      waited = (state.started - state.submitted) / 1000, submitted = state.submitted / 1000,
      began = state.began / 1000, failed_attempts = state.failed_attempts, base = state.base, pair = state.pair,
      model = state.model, resume = state.resume,
    }),
    call('STRLEN', body) <= INLINE and call('GET', body),
    state.pair and call('HGET', job.key, 'handoff') or '',
  }
end

local replies = {}
for i, wanted in ipairs(params.attempts) do replies[i] = guard(wanted[1], start, unpack(wanted)) or false end
-- So many at once suggest that the call that assigned them stopped at its limit, with jobs left over.
woken.workers[params.worker] = #replies * 2 >= BATCH or nil
commit()
return reply(replies)
