-- A pool is the jobs that need the same model, route and capabilities. Its id is that list, as JSON.
-- Which workers fit a pool is worked out when either appears, so that a dispatch never has to.
local KEY = import 'schema'
local call, report, BATCH = import 'base'
local now = import 'clock'
local Records = import 'records'
local Worker, Profile, woken = import 'workers'

local Pool = Records(KEY.pools, 'queued')

local function contains(list, wanted)
  for _, item in ipairs(list) do
    if item == wanted then return true end
  end
  return false
end

-- The one name of a model that callers may write with or without Ollama's `:latest`.
local function model_of(name)
  return (string.gsub(name, ':latest$', ''))
end

local function fits(profile, needs)
  local model, route = needs[1], needs[2]
  for i = 3, #needs do
    local names_its_engine = needs[i] == 'engine=' .. (profile.engine or '')
    if not (names_its_engine or contains(profile.capabilities, needs[i])) then return false end
  end
  return contains(profile.routes, route)
    and (contains(profile.models, model) or contains(profile.models, model .. ':latest'))
end

-- Adds (SADD) or removes (SREM) a worker of a pool, in the indexes of both directions.
local function link(command, pool, worker)
  call(command, KEY.pool_workers .. pool, worker)
  call(command, KEY.worker_pools .. worker, pool)
end

-- Changes the pool's counts of jobs by these amounts. Its first job creates it.
function Pool.count(id, queued, running)
  local pool = Pool.get(id)
  if not pool then
    pool = { queued = 0, running = 0 }
    local needs = cjson.decode(id)
    for _, worker in ipairs(call('HKEYS', KEY.profiles)) do
      local profile = Profile.get(worker)
      if profile and fits(profile, needs) then link('SADD', id, worker) end
    end
  end
  pool.queued, pool.running = pool.queued + queued, pool.running + running
  Pool.put(id, pool)
  if queued > 0 then woken.pools[id] = true end
end

-- Keeps the backlog and the idle pools in step with a record that was written.
function Pool.index(id, pool)
  if not pool then return end
  if pool.queued < 0 or pool.running < 0 then report(nil, "a pool's count of jobs is negative") end
  call(pool.queued > 0 and 'SADD' or 'SREM', KEY.backlog, id)
  if pool.queued + pool.running == 0 then call('ZADD', KEY.idle_pools, now, id) end
end

-- Returns whether there may be more.
function Pool.delete_idle(since)
  local idle = call('ZRANGE', KEY.idle_pools, '-inf', since, 'BYSCORE', 'LIMIT', 0, BATCH)
  for _, id in ipairs(idle) do
    call('ZREM', KEY.idle_pools, id)
    local pool = Pool.get(id)
    if pool and pool.queued + pool.running == 0 then
      for _, worker in ipairs(call('SMEMBERS', KEY.pool_workers .. id)) do link('SREM', id, worker) end
      Pool.put(id, false)
    end
  end
  return #idle == BATCH
end

-- Puts a worker in the pools that this profile fits, and in no others. With no profile, in none.
function Pool.register(worker, profile)
  for _, id in ipairs(call('SMEMBERS', KEY.worker_pools .. worker)) do link('SREM', id, worker) end
  for _, id in ipairs(profile and call('HKEYS', KEY.pools) or {}) do
    if fits(profile, cjson.decode(id)) then link('SADD', id, worker) end
  end
end

function Pool.served_by(id, worker)
  return call('SISMEMBER', KEY.pool_workers .. id, worker) == 1
end

-- The pool's first worker in the sorted set `ranking` that is `wanted`, with a score under any `below`.
-- It is nearly always among the first few, which saves intersecting two large sets.
function Pool.first(id, ranking, below, wanted)
  local FEW = 8
  local highest = below and string.format('(%.0f', below) or '+inf'
  local few = call('ZRANGE', ranking, '-inf', highest, 'BYSCORE', 'LIMIT', '0', FEW)
  for _, worker in ipairs(few) do
    if Pool.served_by(id, worker) and wanted(Worker.get(worker)) then return Worker.get(worker) end
  end
  if #few < FEW then return nil end
  local all = call('ZINTER', 2, ranking, KEY.pool_workers .. id, 'WEIGHTS', 1, 0, 'WITHSCORES')
  for i = 1, #all, 2 do
    if below and tonumber(all[i + 1]) >= below then break end
    if not contains(few, all[i]) and wanted(Worker.get(all[i])) then return Worker.get(all[i]) end
  end
end

-- Whether a prefill and a decode worker can form a pair.
local function compatible(worker, partner)
  for _, tag in ipairs(Profile.get(worker.id).pairs_with) do
    if contains(Profile.get(partner.id).pairs_with, tag) then return true end
  end
  return false
end

-- Whether the pool has a mixed worker or a whole pair, busy or not, that is ready and `wanted`.
-- If not, also whether it has half a pair. A large pool is sampled.
function Pool.has(id, wanted)
  local halves = { prefill = {}, decode = {} }
  for _, member in ipairs(call('SRANDMEMBER', KEY.pool_workers .. id, 64)) do
    local worker = Worker.get(member)
    if Worker.ready(worker) and wanted(worker) then
      if worker.role == 'mixed' then return true end
      for _, partner in ipairs(worker.role == 'prefill' and halves.decode or halves.prefill) do
        if compatible(worker, partner) then return true end
      end
      table.insert(halves[worker.role], worker)
    end
  end
  return false, #halves.prefill + #halves.decode > 0
end

return Pool, contains, compatible, model_of
