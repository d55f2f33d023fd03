#!lua flags=allow-oom
-- Deletes finished jobs before their time, and frees their idempotency keys.
-- params: jobs
local KEY = import 'schema'
local call, params, guard, reply = import 'base'
local Job = import 'jobs'

local function forget(id)
  local job = Job.get(id)
  if not (job and job.state.ended) then return end
  local idempotency = job.spec.idempotency_hash and KEY.idempotency .. job.spec.idempotency_hash
  if idempotency and call('GET', idempotency) == id then call('DEL', idempotency) end
  call('ZREM', KEY.kept, id)
  Job.expire(id, 0)
end

for _, id in ipairs(params.jobs) do guard(id, forget, id) end
return reply()
