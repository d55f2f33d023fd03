#!lua flags=allow-oom
-- A worker takes up attempts that it was assigned. Each now counts toward max_attempts.
-- params: worker, attempts = {{job, attempt}, ...}
-- reply:  for each, nil if it is not this worker's to run now; else {spec, state, body, handoff}.
--         A large body is nil, to be fetched outside a script.
--#include dispatch

local function start(job, attempt)
  if not job or job.attempt ~= attempt then return false end
  local state = job.state
  if params.worker == state.worker then
    if state.awaits_prefill then return false end
    if job.size > state.base then -- running it again would put other bytes under the same attempt
      Life.fail(job, params.worker, { kind = 'failed', reason = 'Redis lost the end of the attempt' })
      return false
    end
  elseif params.worker ~= state.prefill then
    return false
  end
  if state.server ~= this_server() then -- so might this, if a former server lost all trace of its run
    Life.requeue(job, 'Redis was replaced before the attempt started')
    return false
  end
  Job.start(job)
  local body = P .. 'body:' .. job.id
  return {
    call('HGET', job.key, 'spec'),
    cjson.encode({
      waited = (state.started - state.submitted) / 1000, submitted = state.submitted / 1000,
      began = state.began / 1000, setbacks = state.setbacks, base = state.base, pair = state.pair,
      model = state.model,
    }),
    call('STRLEN', body) <= INLINE and call('GET', body),
    state.pair and call('HGET', job.key, 'handoff') or '',
  }
end

local replies = {}
for i, wanted in ipairs(params.attempts) do replies[i] = start(Job.get(wanted[1]), wanted[2]) end
woken.workers[params.worker] = #replies * 2 >= STEPS or nil -- the call that assigned these may have had more
commit()
return replies
