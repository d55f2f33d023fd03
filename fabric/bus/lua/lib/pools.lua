-- A pool is the jobs that need the same model, route and capabilities. Its id is that list, as JSON.
-- Which workers fit it is worked out when either appears, so that a dispatch never has to.
--
-- pools           hash: id -> counts of queued and running jobs
-- backlog         set of the pools that have queued jobs
-- idle            sorted set of pools by when they fell empty
-- serves:POOL     set of the workers that fit it
-- fits:WORKER     set of the pools that it fits
--#include workers

local Pool = Records(P .. 'pools')

local function contains(list, wanted)
  for _, item in ipairs(list) do
    if item == wanted then return true end
  end
  return false
end

local function fits(profile, needs)
  local model, route = needs[1], needs[2]
  for i = 3, #needs do
    local is_the_engine = needs[i] == 'engine=' .. (profile.engine or '')
    if not (is_the_engine or contains(profile.capabilities, needs[i])) then return false end
  end
  return contains(profile.routes, route)
    and (contains(profile.models, model) or contains(profile.models, model .. ':latest'))
end

local function link(verb, pool, worker)
  call(verb, P .. 'serves:' .. pool, worker)
  call(verb, P .. 'fits:' .. worker, pool)
end

function Pool.count(id, queued, running)
  local pool = Pool.get(id)
  if not pool then
    pool = { queued = 0, running = 0 }
    local needs = cjson.decode(id)
    for _, worker in ipairs(call('HKEYS', P .. 'profiles')) do
      if fits(Profile.get(worker), needs) then link('SADD', id, worker) end
    end
  end
  pool.queued, pool.running = pool.queued + queued, pool.running + running
  Pool.put(id, pool)
  if queued > 0 then woken.pools[id] = true end
end

function Pool.index(id, pool)
  if not pool then return end
  call(pool.queued > 0 and 'SADD' or 'SREM', P .. 'backlog', id)
  if pool.queued + pool.running == 0 then call('ZADD', P .. 'idle', now, id) end
end

function Pool.forget_idle(since)
  for _, id in ipairs(call('ZRANGE', P .. 'idle', '-inf', since, 'BYSCORE', 'LIMIT', 0, STEPS)) do
    call('ZREM', P .. 'idle', id)
    local pool = Pool.get(id)
    if pool and pool.queued + pool.running == 0 then
      for _, worker in ipairs(call('SMEMBERS', P .. 'serves:' .. id)) do link('SREM', id, worker) end
      Pool.put(id, false)
    end
  end
end

-- Puts a worker in the pools that this profile fits, and in no others. With no profile, in none.
function Pool.enrol(worker, profile)
  for _, id in ipairs(call('SMEMBERS', P .. 'fits:' .. worker)) do link('SREM', id, worker) end
  for _, id in ipairs(profile and call('HKEYS', P .. 'pools') or {}) do
    if fits(profile, cjson.decode(id)) then link('SADD', id, worker) end
  end
end

function Pool.served_by(id, worker)
  return call('SISMEMBER', P .. 'serves:' .. id, worker) == 1
end

-- The first of a pool's workers in a sorted set, with a score under any `below`, that is `wanted`.
-- The answer is nearly always among the first few, which spares intersecting two large sets.
function Pool.first(id, ranking, below, wanted)
  local FEW = 8
  local highest = below and string.format('(%.0f', below) or '+inf'
  local few = call('ZRANGE', ranking, '-inf', highest, 'BYSCORE', 'LIMIT', '0', FEW)
  for _, worker in ipairs(few) do
    if Pool.served_by(id, worker) and wanted(Worker.get(worker)) then return Worker.get(worker) end
  end
  if #few < FEW then return nil end
  local all = call('ZINTER', 2, ranking, P .. 'serves:' .. id, 'WEIGHTS', 1, 0, 'WITHSCORES')
  for i = 1, #all, 2 do
    if below and tonumber(all[i + 1]) >= below then break end
    if not contains(few, all[i]) and wanted(Worker.get(all[i])) then return Worker.get(all[i]) end
  end
end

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
  for _, member in ipairs(call('SRANDMEMBER', P .. 'serves:' .. id, 64)) do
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
