#!lua flags=allow-oom
-- Describes the jobs that are named, or else one page of an index.
-- params: jobs; or index ('due' or 'kept'), first, count
-- reply:  {{id, spec, state, what it waits for} for each job that exists, how many ids were looked at}
local KEY = import 'schema'
local call, params, guard, reply = import 'base'
local commit = import 'dispatch'
local Job = import 'jobs'
local Lifecycle = import 'lifecycle'
local Sweep = import 'sweep'

local function describe(id)
  local spec, state = unpack(call('HMGET', KEY.job .. id, 'spec', 'state'))
  if not spec then return nil end
  local job = Job.get(id)
  return { id, spec, state, job.state.phase == 'queued' and Lifecycle.waiting_for(job) }
end

Sweep.run()
commit()
local index = params.index == 'due' and KEY.due or KEY.kept
local ids = params.jobs or call('ZRANGE', index, params.first, params.first + params.count - 1, 'REV')
local found = {}
for _, id in ipairs(ids) do found[#found + 1] = guard(id, describe, id) end
return reply({ found, #ids })
