#!lua flags=allow-oom
-- Cancels a job, unless it has ended.
-- params: job, reason
local params, guard, reply = import 'base'
local commit = import 'dispatch'
local Job = import 'jobs'
local Lifecycle = import 'lifecycle'

guard(params.job, function()
  local job = Job.get(params.job)
  if job and not job.state.ended then Lifecycle.finish(job, 'cancelled', 'job_cancelled', params.reason) end
end)
commit()
return reply()
