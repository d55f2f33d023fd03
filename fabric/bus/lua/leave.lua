#!lua flags=allow-oom
-- Readers leave jobs. An attached job ends with its last caller, and a finished one is kept no
-- longer than it asked to be once nobody reads it.
-- params: inbox, leaves = {{job, caller ('' for a mere reader), whether the inbox has no other,
--         whether the job is spent: the caller has seen it end, and it is neither kept nor shared}, ...}
--#include dispatch

local function leave(id, caller, last, spent)
  local job = Job.peek(id)
  if not job then return end
  if spent and last and job.readers == params.inbox and call('HEXISTS', job.key, 'outcome') == 1 then
    return Job.expire(job, now)
  end
  job = Job.get(id)
  local state = job.state
  if last then Output.set_reader(job, params.inbox, false) end
  if state.callers and state.callers[caller] then
    state.callers[caller] = nil
    Job.save(job)
  end
  local wanted = state.callers and next(state.callers)
  if state.ended then
    if job.readers == '' and not wanted then
      job.expires = state.ended + job.spec.keep
      Job.save(job)
    end
  elseif state.callers and not wanted then
    Life.finish(job, 'cancelled', 'job_cancelled', 'The job was cancelled because its caller left.')
  else
    call('HSET', job.key, 'seen', now)
    call('ZADD', P .. 'due', Job.due(job, now), job.id)
  end
end

for _, leaving in ipairs(params.leaves) do leave(unpack(leaving)) end
commit()
