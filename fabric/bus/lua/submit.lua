#!lua
-- Accepts jobs. It lacks the allow-oom flag, so a full Redis refuses it while still running the others.
-- params: inbox
-- bytes:  the fields of a `Submission`, for each job. A body over INLINE is empty here, and is uploaded to its key
-- reply:  {an `Admission`, id} for each
local CONST, KEY = import 'schema'
local call, params, guard, reply = import 'base'
local now = import 'clock'
local dispatch, commit = import 'dispatch'
local Fallback = import 'fallback'
local Job = import 'jobs'
local Lane = import 'lanes'
local Lifecycle = import 'lifecycle'
local Placement = import 'placement'
local Pool = import 'pools'
local Quotas = import 'quotas'
local set_reader = import 'readers'
local sweep_due = import 'sweep_state'
local woken = import 'workers'

-- Adds the submitter to the callers of the job that already stands for its request.
local function join(job, id, spec)
  if job.spec.digest ~= spec.digest then return 'clash' end
  local state = job.state
  if spec.detached then
    state.callers = nil
  else
    if state.callers then state.callers[id] = true end
    set_reader(job, params.inbox, true)
  end
  call('HSET', job.key, 'seen', now)
  Job.save(job)
  return 'joined'
end

local function accept(id, spec_json, spec, body)
  local state = { phase = 'queued', submitted = now, attempts = 0, resume = 'restart', compact = spec.streamed }
  state.callers = not spec.detached and { [id] = true } or nil
  local readers = spec.detached and '' or params.inbox
  local job = { id = id, key = KEY.job .. id, attempt = '', size = 0, readers = readers, spec = spec, state = state }
  local refusal = Quotas.refusal(spec)
  -- Looking for a fallback creates pools, which a job that is refused in any of them must not leave behind.
  local may_fall_back = spec.fallback_pools and (not refusal or refusal == 'lane_full')
  local fallback = may_fall_back and not Fallback.is_served(spec.pool) and Fallback.choose(job)
  if fallback then
    spec_json = Fallback.redirect(job, spec_json, fallback, 'had no worker in service')
    refusal = Quotas.refusal(spec)
  end
  if refusal then return refusal end
  local uploaded = #body < spec.body_size
  if uploaded and call('STRLEN', KEY.body .. id) ~= spec.body_size then return 'needs_body' end

  job.expires = 0 -- until it is fully stored, so that an error below leaves no half of a job
  Job.add(job)
  if call('ZADD', KEY.due, Lifecycle.deadline(job, now), id) == 0 then
    error('the record of an earlier job with this id is missing')
  end
  call('HSET', job.key, 'spec', spec_json, 'size', '0', 'readers', readers, 'seen', now)
  local expiry = Job.fallback_expiry(job)
  if uploaded then
    call('PEXPIREAT', KEY.body .. id, expiry)
  else
    call('SET', KEY.body .. id, body, 'PXAT', expiry)
  end
  if spec.idempotency_hash then call('SET', KEY.idempotency .. spec.idempotency_hash, id, 'PXAT', expiry) end
  if spec.quota then call('HINCRBY', KEY.quotas, spec.quota, 1) end
  if Lane.push(job) then Quotas.charge_lane(Lane.id(spec), spec.tenant) end
  Pool.count(spec.pool, 1, 0)

  -- With no job before it and a slot free there is nothing to choose, so it is assigned at once.
  local slot = Pool.get(spec.pool).queued == 1 and guard(id, Placement.find_slot, job)
  if slot then
    -- An inline job counts as started even if its worker is frozen, so it needs an attempt to spare.
    -- A worker of release 0.1.0 would take the empty body of an uploaded job for the real one.
    local inline = not slot.prefill and spec.max_attempts > 1 and (not uploaded or slot.worker.script_version)
    Lifecycle.assign(job, slot, inline and { spec = spec_json, body = body })
  else
    Lane.wait(job)
    if spec.fallback_pools then Fallback.watch(job) end
  end
  job.expires = nil
  Quotas.charge(job)
  return 'accepted'
end

local function submit(id, spec_json, body)
  local spec = cjson.decode(spec_json)
  local earlier = Job.get(id) -- from a call whose reply was lost
  if not earlier and spec.idempotency_hash then
    local holder = call('GET', KEY.idempotency .. spec.idempotency_hash)
    earlier = holder and guard(holder, Job.get, holder)
  end
  earlier = earlier and earlier.state.entry and earlier
  local admission = earlier and join(earlier, id, spec) or accept(id, spec_json, spec, body)
  if #body < spec.body_size and not Job.peek(id) then call('DEL', KEY.body .. id) end -- refused after all
  return { admission, earlier and earlier.id or id }
end

if sweep_due then
  local Sweep = import 'sweep'
  Sweep.run()
  if next(woken.workers) then guard(nil, dispatch) end -- a slot that the sweep freed is for jobs that were waiting
end
local replies = {}
for at = 1, #ARGV - 1, CONST.Submission.FIELDS do
  local id = ARGV[at + CONST.Submission.job]
  local admission = guard(id, submit, id, ARGV[at + CONST.Submission.spec], ARGV[at + CONST.Submission.body])
  replies[#replies + 1] = admission or { 'error', id }
end
commit()
return reply(replies)
