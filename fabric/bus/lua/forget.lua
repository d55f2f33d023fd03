#!lua flags=allow-oom
-- Deletes finished jobs before their time, and frees their idempotency keys.
-- params: jobs
--#include jobs

for _, id in ipairs(params.jobs) do
  local job = Job.get(id)
  if job and job.state.ended then
    local once = job.spec.once and P .. 'once:' .. job.spec.once
    if once and call('GET', once) == id then call('DEL', once) end
    call('ZREM', P .. 'kept', id)
    Job.expire(job, 0)
  end
end
