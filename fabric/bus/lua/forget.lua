#!lua flags=allow-oom
-- Deletes finished jobs before their time, and frees their idempotency keys.
-- params: jobs
local params, guard, reply = import 'base'
local Job = import 'jobs'
local Lifecycle = import 'lifecycle'

local function forget(id)
  local job = Job.get(id)
  if job and job.state.ended then Lifecycle.forget(job, 0) end
end

for _, id in ipairs(params.jobs) do guard(id, forget, id) end
Job.write()
return reply()
