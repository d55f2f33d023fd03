-- Workers and their slots.
--
-- workers         hash: id -> card (name, role, state, capacity, slots in use, counts)
-- profiles        hash: id -> what it offers; large, and read only when placement needs it
-- alive:ID        the heartbeat, which expires
-- running:ID      hash: job -> attempt
-- free:ROLE       sorted set of the workers that have a free slot, the best first
-- worker:ID       its channel
--#include base

local Worker = Records(P .. 'workers')
local Profile = Records(P .. 'profiles')

function Worker.channel(id)
  return P .. 'worker:' .. id
end

-- Posts an `Order`: see fabric/bus/schema.py.
function Worker.tell(id, verb, job, attempt, brief)
  Mail.post(Worker.channel(id), '\148', cmsgpack.pack(verb, job, attempt), unpack(brief or { '\192' }))
end

function Worker.draining(worker)
  return worker.drained or worker.state == 'draining'
end

-- Whether it takes jobs. A worker that is not listening gets none, long before it counts as dead.
local present = {}
function Worker.ready(worker)
  if not worker or worker.state ~= 'ready' or worker.drained then return false end
  local id = worker.id
  if present[id] == nil then
    present[id] = call('EXISTS', P .. 'alive:' .. id) == 1 and subscribed(Worker.channel(id))
  end
  return present[id]
end

function Worker.has_slot(worker)
  return Worker.ready(worker) and worker.running < worker.capacity
end

-- What each policy ranks a free worker by, lowest first.
local COST = {
  -- The time per token, stretched by the load. Paces within about 20% of each other count as equal,
  -- so that noise does not herd jobs.
  ['fastest'] = function(worker)
    local pace = worker.pace or tonumber(call('HGET', SHARD, 'pace')) or 0.02
    local rounded = 1.2 ^ math.floor(math.log(pace) / math.log(1.2))
    return rounded * (1 + (worker.running + 1) / worker.capacity)
  end,
  ['least-loaded'] = function(worker) return worker.running / worker.capacity end,
  ['round-robin'] = function(worker) return tonumber(worker.last or 0) end,
}

-- Its place among the free workers may have changed. However often, it is worked out once, by `sort`.
local unsorted = {}
function Worker.rank(worker)
  unsorted[worker] = true
end

function Worker.sort()
  for worker in pairs(unsorted) do
    unsorted[worker] = nil
    local free = P .. 'free:' .. worker.role
    if Worker.has_slot(worker) then
      call('ZADD', free, worker.role == 'prefill' and worker.volume or COST[setting('policy')](worker), worker.id)
    else
      call('ZREM', free, worker.id)
    end
  end
end

-- Takes (+1) or gives back (-1) one slot for a job.
function Worker.occupy(worker, job, change)
  worker.running = worker.running + change
  worker.volume = worker.volume + change * job.spec.volume
  if job.state.suspect then
    worker.suspects = worker.suspects + change
    if change > 0 then worker[worker.suspects == 1 and 'first_suspect' or 'crowded'] = now end
  end
  if change > 0 then
    worker.requests, worker.last = worker.requests + 1, stamp()
    call('HSET', P .. 'running:' .. worker.id, job.id, job.attempt)
  else
    woken.workers[worker.id] = true
    call('HDEL', P .. 'running:' .. worker.id, job.id)
  end
  Worker.put(worker.id, worker)
  Worker.rank(worker)
end

function Worker.count(worker, result, seconds)
  worker[result], worker.seconds = worker[result] + 1, worker.seconds + seconds
  Worker.put(worker.id, worker)
end
