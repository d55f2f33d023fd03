#!lua
-- Accepts jobs. The only script without allow-oom: a full Redis refuses it, and runs the rest.
-- params: inbox
-- bytes:  id, spec, body, for each job
-- reply:  {word, id} for each: 'accepted', 'joined' (its idempotency key stands for that job),
--         or why not: 'clash', 'over_quota', 'lane_full', 'too_many_lanes'
--#include upkeep

local function join(job, id, spec)
  if job.spec.digest ~= spec.digest then return 'clash' end
  local state = job.state
  if spec.detached then
    state.callers = nil
  else
    if state.callers then state.callers[id] = true end
    Output.set_reader(job, params.inbox, true)
  end
  call('HSET', job.key, 'seen', now)
  Job.save(job)
  return 'joined'
end

local function accept(id, spec_json, spec, body)
  if spec.quota and (tonumber(call('HGET', P .. 'quotas', spec.quota)) or 0) >= spec.quota_limit then
    return 'over_quota'
  end
  local full = Lane.full(spec)
  if full then return full end

  local job = Job.create(id, spec_json, spec, spec.detached and '' or params.inbox)
  job.state.callers = not spec.detached and { [id] = true } or nil
  call('SET', P .. 'body:' .. id, body, 'PXAT', Job.horizon(job))
  call('ZADD', P .. 'due', Job.due(job, now), id)
  if spec.once then call('SET', P .. 'once:' .. spec.once, id, 'PXAT', Job.horizon(job)) end
  if spec.quota then call('HINCRBY', P .. 'quotas', spec.quota, 1) end
  -- A job sent with its order counts as started even on a frozen worker, so it needs an attempt to spare.
  local briefed = #body <= INLINE and spec.max_attempts > 1
  enqueue(job, briefed and { '\147', cmsgpack.pack(now), binary(spec_json), spec_json, binary(body), body })
  return 'accepted'
end

Upkeep.sweep()
if next(woken.workers) then dispatch() end -- a slot that the sweep freed is for those who were waiting
local replies = {}
for i = 2, #ARGV, 3 do
  local id, spec = ARGV[i], cjson.decode(ARGV[i + 1])
  -- A job with this very id is from a call whose reply was lost.
  local earlier = Job.get(id) or spec.once and Job.get(call('GET', P .. 'once:' .. spec.once) or id)
  if earlier then
    replies[#replies + 1] = { join(earlier, id, spec), earlier.id }
  else
    replies[#replies + 1] = { accept(id, ARGV[i + 1], spec, ARGV[i + 2]), id }
  end
end
commit()
return replies
