#!lua flags=allow-oom
-- Readers leave jobs. An attached job is cancelled when its last caller leaves. A finished job that
-- nobody reads any more is kept only as long as its `keep` asks.
-- params: inbox, leaves (each a `Leave`)
local CONST, KEY = import 'schema'
local call, params, guard, reply = import 'base'
local Job = import 'jobs'
local Ledger = import 'ledger'

-- Deletes a finished job that only this reader knew of. Returns whether the job is gone.
local function dispose(id, request)
  local job = Job.peek(id)
  if not job then return true end
  local disposable = request[CONST.Leave.disposable] and request[CONST.Leave.last] and job.readers == params.inbox
  if not disposable or call('HEXISTS', job.key, 'outcome') == 0 then return false end
  if Ledger.set(id, nil) then call('ZREM', KEY.kept, id) end
  Job.expire(id, 0)
  return true
end

-- Most calls return here, before the dispatcher is defined.
local remaining = {}
for _, request in ipairs(params.leaves) do
  local id = request[CONST.Leave.job]
  if guard(id, dispose, id, request) == false then remaining[#remaining + 1] = request end
end
if #remaining == 0 then return reply() end

local now = import 'clock'
local commit = import 'dispatch'
local Lifecycle = import 'lifecycle'
local set_reader = import 'readers'

local function leave(id, request)
  local caller, last = request[CONST.Leave.caller], request[CONST.Leave.last]
  if call('EXISTS', KEY.job .. id) == 0 then return end -- another leave of this call deleted it
  local job = Job.get(id)
  local state = job.state
  if last then set_reader(job, params.inbox, false) end
  if state.callers and state.callers[caller] then
    state.callers[caller] = nil
    Job.save(job)
  end
  local has_callers = state.callers and next(state.callers)
  if state.ended then
    if job.readers == '' and not has_callers then
      local kept_until = math.min(state.ended + job.spec.keep, call('PEXPIRETIME', job.key))
      if kept_until <= now then return Lifecycle.forget(job, 0) end
      job.expires = kept_until
      call('ZADD', KEY.kept, 'XX', kept_until, id)
      Job.save(job)
    end
  elseif state.callers and not has_callers then
    Lifecycle.finish(job, 'cancelled', 'job_cancelled', 'The job was cancelled because its caller left.')
  else
    call('HSET', job.key, 'seen', now)
    call('ZADD', KEY.due, Lifecycle.deadline(job, now), id)
  end
end

for _, request in ipairs(remaining) do
  local id = request[CONST.Leave.job]
  guard(id, leave, id, request)
end
commit()
return reply()
