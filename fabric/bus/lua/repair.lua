#!lua flags=allow-oom
-- Runs after another script has reported errors, and cleans up after records that were deleted or
-- damaged from outside. Only what it finds damaged is removed, since an error may also be a bug's.
--
-- A damaged job is deleted, so its readers see a job that Redis lost. A damaged worker is treated as
-- dead, and registers again if it is alive. Counts are rebuilt from the streams and hashes they count.
-- A lost job's lane is unknown, so this may read every lane: that is why it is a script of its own.
-- params: jobs, the ids that the errors named
-- reply:  'repaired', or 'intact' if it found nothing wrong
local CONST, KEY = import 'schema'
local call, params, guard, reply = import 'base'
local stamp = import 'clock'
local commit = import 'dispatch'
local Job = import 'jobs'
local Lane, GROUP, AHEAD, STAMP_WIDTH = import 'lanes'
local Ledger = import 'ledger'
local Lifecycle, RANK_WIDTH = import 'lifecycle'
local Pool = import 'pools'
local Sweep = import 'sweep'
local Worker, Profile, woken = import 'workers'

local lost_jobs, repaired = {}, false

local function add_all(set, list)
  for _, item in ipairs(list) do set[item] = true end
  return set
end

-- Whether a decoded record has each of the `required` fields, with its type.
local function is_complete(record, required)
  if type(record) ~= 'table' then return false end
  for field, kind in pairs(required) do
    if type(record[field]) ~= kind then return false end
  end
  return true
end

-- The job, if it is intact. Otherwise it is added to `lost_jobs`.
local function check_job(id)
  local ok, intact = pcall(function()
    local job = Job.get(id)
    return job.size and job.readers and tonumber(call('HGET', job.key, 'seen'))
      and is_complete(job.spec, CONST.REQUIRED.Spec) and is_complete(job.state, CONST.REQUIRED.JobState)
      and (job.state.ended or call('XRANGE', KEY.lane .. Lane.id(job.spec), job.state.entry, job.state.entry)[1])
  end)
  if ok and intact then return Job.get(id) end
  lost_jobs[id], repaired = true, true
end

-- Removes the lost jobs from a sorted set whose members are `width` characters followed by a job's id.
local function remove_lost(key, width)
  for _, member in ipairs(next(lost_jobs) and call('ZRANGE', key, 0, -1) or {}) do
    if lost_jobs[string.sub(member, width + 1)] then call('ZREM', key, member) end
  end
end

-- Recounts a worker's slots. Returns a stand-in for its record if that or its profile is damaged.
local function repair_worker(id)
  local running, prompt_bytes, suspects = 0, 0, 0
  local attempts = call('HGETALL', KEY.running .. id)
  for i = 1, #attempts, 2 do
    local job = check_job(attempts[i])
    if job and job.attempt == attempts[i + 1] then
      running, prompt_bytes = running + 1, prompt_bytes + job.spec.body_size
      suspects = suspects + (job.state.suspect and 1 or 0)
    else
      call('HDEL', KEY.running .. id, attempts[i])
      Worker.command(id, 'stop', { id = attempts[i], attempt = attempts[i + 1] })
    end
  end
  remove_lost(KEY.preemptible_jobs .. id, RANK_WIDTH)
  Lifecycle.index_preemptible(id)

  local worker = Worker.get(id)
  local intact = is_complete(worker, CONST.REQUIRED.WorkerRecord)
    and is_complete(Profile.get(id), CONST.REQUIRED.Profile)
  if not intact then
    worker = { id = id, name = id, role = 'mixed', state = 'unhealthy' }
    for _, role in ipairs({ 'mixed', 'prefill', 'decode' }) do call('ZREM', KEY.free .. role, id) end
  end
  repaired = repaired or worker.running ~= running
  worker.running, worker.prompt_bytes, worker.suspects = running, prompt_bytes, suspects
  Worker.put(id, worker)
  Worker.rerank(worker)
  woken.workers[id] = true
  return not intact and worker
end

-- A lane's id is POOL:PRIORITY:TENANT. The pool is JSON, and it and the tenant may contain anything.
local function parse_lane_id(id)
  for after in string.gmatch(id, '"%]()') do
    local pool = string.sub(id, 1, after - 1)
    if pcall(cjson.decode, pool) then return pool, string.match(id, '^:(%-?%d+):(.*)$', after) end
  end
end

local function remove_lost_entries(stream)
  local entries = next(lost_jobs) and call('XRANGE', stream, '-', '+', 'COUNT', 1000) or {}
  while #entries > 0 do
    for _, entry in ipairs(entries) do
      if lost_jobs[entry[2][2]] then
        call('XACK', stream, GROUP, entry[1])
        call('XDEL', stream, entry[1])
      end
    end
    entries = call('XRANGE', stream, '(' .. entries[#entries][1], '+', 'COUNT', 1000)
  end
end

-- Rebuilds a lane's record and its place in the order from its stream, and adds its entries to `totals`.
local function repair_lane(id, totals)
  local stream, pool, priority, tenant = KEY.lane .. id, parse_lane_id(id)
  local old = Lane.get(id) or {}
  remove_lost_entries(stream)
  local length = call('XLEN', stream)
  if length == 0 then
    call('DEL', stream)
    Ledger.set(id, nil)
    return Lane.put(id, false)
  end
  local group = call('XINFO', 'GROUPS', stream)[1]
  local pending, last_read = group[6], group[8]
  local lane = { tenant = tenant, priority = priority, unread = length - pending, read = last_read }
  lane.weight, lane.turn_used = tonumber(old.weight), tonumber(old.turn_used) -- the stream does not tell these
  if lane.unread > 0 then
    lane.turn = old.turn or stamp()
    call('ZADD', KEY.lane_order .. pool, -priority, lane.turn .. id)
  end
  repaired = repaired or old.unread ~= lane.unread
  Lane.put(id, lane)
  local total = totals[pool] or { unread = 0, pending = 0 }
  totals[pool], total.unread, total.pending = total, total.unread + lane.unread, total.pending + pending
end

local function repair_pool(id, total)
  remove_lost(KEY.ahead .. id, STAMP_WIDTH)
  local pool, ahead = Pool.get(id), call('ZCARD', KEY.ahead .. id)
  local queued, running = total.unread + ahead, total.pending - ahead
  if not pool or pool.queued ~= queued or pool.running ~= running then
    Pool.put(id, false)
    Pool.count(id, queued, running)
    repaired = true
  end
end

local function recount_quotas()
  if call('DEL', KEY.quotas) == 0 then return end
  for _, id in ipairs(call('ZRANGE', KEY.due, 0, -1)) do
    local ok, quota = pcall(function() return cjson.decode(call('HGET', KEY.job .. id, 'spec')).quota end)
    if ok and quota then call('HINCRBY', KEY.quotas, quota, 1) end
  end
end

-- Any one record may be gone, so each kind is also looked for in the indexes that refer to it.
local lanes = add_all({}, call('HKEYS', KEY.lanes))
local pools = add_all(add_all({}, call('HKEYS', KEY.pools)), call('SMEMBERS', KEY.backlog))
local workers = add_all(add_all({}, call('HKEYS', KEY.workers)), call('HKEYS', KEY.profiles))
for _, id in ipairs(params.jobs) do check_job(id) end
for pool in pairs(pools) do
  for _, member in ipairs(call('ZRANGE', KEY.lane_order .. pool, 0, -1)) do
    lanes[string.sub(member, STAMP_WIDTH + 1)] = true
  end
end
for id in pairs(lanes) do
  for _, consumer in ipairs(redis.pcall('XINFO', 'CONSUMERS', KEY.lane .. id, GROUP)) do
    local name, pending = consumer[2], consumer[4]
    if name ~= AHEAD and pending > 0 then workers[name] = true end
  end
end

local lost_workers = {}
for id in pairs(workers) do
  lost_workers[id] = guard(nil, repair_worker, id) or nil
  for _, job_id in ipairs(call('HKEYS', KEY.running .. id)) do lanes[Lane.id(Job.get(job_id).spec)] = true end
end
for id in pairs(lost_jobs) do
  Job.expire(id, 0)
  Ledger.set(id, nil)
  call('ZREM', KEY.due, id)
  call('ZREM', KEY.kept, id)
end
if next(lost_jobs) then recount_quotas() end

local totals = {}
for pool in pairs(pools) do
  totals[pool] = { unread = 0, pending = 0 }
  call('DEL', KEY.lane_order .. pool)
end
for id in pairs(lanes) do guard(nil, repair_lane, id, totals) end
for id, total in pairs(totals) do guard(nil, repair_pool, id, total) end
for _, worker in pairs(lost_workers) do guard(nil, Sweep.fail_over, worker, worker.running) end
commit()
return reply(repaired and 'repaired' or 'intact')
