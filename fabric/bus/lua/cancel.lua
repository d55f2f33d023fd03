#!lua flags=allow-oom
-- Cancels a job, unless it has ended.
-- params: job, reason
-- reply:  the job, as `describe` gives it. A later call might not find it: one that is not kept is deleted
--         here, or as soon as its reader has seen its end
local params, guard, reply = import 'base'
local describe = import 'describe'
local commit = import 'dispatch'
local Job = import 'jobs'
local Lifecycle = import 'lifecycle'

local description = guard(params.job, function()
  local job = Job.get(params.job)
  if job and not job.state.ended then Lifecycle.finish(job, 'cancelled', 'job_cancelled', params.reason) end
  return describe(params.job)
end)
commit()
return reply(description)
