-- A job as its callers see it.
local KEY = import 'schema'
local call = import 'base'
local Job = import 'jobs'
local Lifecycle = import 'lifecycle'

-- { id, spec, state, what it waits for }, with this call's changes. Nil if there is no such job.
local function describe(id)
  local spec = call('HGET', KEY.job .. id, 'spec')
  if not spec then return nil end
  local job = Job.get(id)
  return { id, spec, cjson.encode(job.state), job.state.phase == 'queued' and Lifecycle.waiting_for(job) }
end

return describe
