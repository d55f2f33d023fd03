#!lua flags=allow-oom
-- Moves a running job to another worker, as an operator asks.
-- params: job, and when its current attempt `began`, so that a repeated call moves it only once
-- reply:  {'moved' or why it was not, the job as `describe` gives it}
local params, guard, reply = import 'base'
local describe = import 'describe'
local commit = import 'dispatch'
local Job = import 'jobs'
local Preemption = import 'preemption'

local outcome = guard(params.job, function()
  local job = Job.get(params.job)
  if not job or job.state.phase ~= 'running' then return { 'not_running' } end
  return { job.state.began == params.began and Preemption.move(job) or 'moved', describe(params.job) }
end)
commit()
return reply(outcome or { 'not_running' })
