#!lua flags=allow-oom
-- Describes the jobs that are named, or else one page of an index.
-- params: jobs; or index ('due' or 'kept'), first, count
-- reply:  {id, spec, state, what it waits for} for each job that exists, and the ids looked at
--#include upkeep

Upkeep.sweep()
commit()
local ids = params.jobs or call('ZRANGE', P .. params.index, params.first, params.first + params.count - 1, 'REV')
local found = {}
for _, id in ipairs(ids) do
  local spec, state = unpack(call('HMGET', P .. 'job:' .. id, 'spec', 'state'))
  if spec then
    local job = Job.get(id)
    found[#found + 1] = { id, spec, state, job.state.phase == 'queued' and Life.waiting_for(job) }
  end
end
return { found, #ids }
