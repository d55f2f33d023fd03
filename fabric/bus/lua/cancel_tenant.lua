#!lua flags=allow-oom
-- Scans one page of an index for a tenant's jobs. Cancels the unfinished ones, and frees what all hold.
-- params: tenant, reason, index ('due' or 'kept'), cursor
-- reply:  {the next cursor, which is '0' at the end; how many jobs it cancelled or deleted}
local KEY = import 'schema'
local call, params, guard, reply, BATCH = import 'base'
local now = import 'clock'
local commit = import 'dispatch'
local Job = import 'jobs'
local Lifecycle = import 'lifecycle'
local Output = import 'output'
local setting = import 'settings'

-- Returns whether the job counts in the reply.
local function clear(id)
  local job = Job.get(id)
  if not (job and job.spec.tenant == params.tenant) then return false end
  local state, grace = job.state, math.ceil(setting('caller_grace') * 1000)
  local unfinished = not state.ended
  if unfinished then Lifecycle.finish(job, 'cancelled', 'job_cancelled', params.reason) end
  if state.phase ~= 'done' then
    call('DEL', KEY.body .. id)
    Output.discard(job)
  end
  -- The record stays for a moment where someone has yet to learn how the job ended. A caller that
  -- found none would take it that Redis had lost the job, and submit it again.
  local just_cancelled = state.phase == 'cancelled' and now < state.ended + grace
  local awaited = state.callers and next(state.callers)
  Lifecycle.forget(job, (just_cancelled or awaited) and now + grace or 0)
  return unfinished or not just_cancelled
end

local page = call('ZSCAN', params.index == 'due' and KEY.due or KEY.kept, params.cursor, 'COUNT', BATCH / 2)
local members, count = page[2], 0
for i = 1, #members, 2 do
  if guard(members[i], clear, members[i]) then count = count + 1 end
end
commit()
return reply({ page[1], count })
