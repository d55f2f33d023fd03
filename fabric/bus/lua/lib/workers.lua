-- Workers and their slots. `Worker.get` gives a `WorkerRecord`, and `Profile.get` what the worker
-- offers, which is large and so is read only when placement needs it.
local CONST, KEY, PACK = import 'schema'
local call, SHARD = import 'base'
local now, stamp = import 'clock'
local Publisher = import 'publisher'
local Records = import 'records'
local setting = import 'settings'

local Worker = Records(KEY.workers, 'running')
local Profile = Records(KEY.profiles, 'models')

-- The pools that got a job and the workers that got a free slot in this call. The dispatcher looks at no others.
local woken = { pools = {}, workers = {} }

-- Tells a worker to 'run' or 'stop' an attempt. `inline` is { spec = its JSON, body }, for a new job.
function Worker.command(id, verb, job, inline)
  if inline then
    Publisher.add(KEY.worker_channel .. id, PACK.Command {
      verb = verb, job = job.id, attempt = job.attempt,
      inline = PACK.InlineJob { submitted = now, spec = inline.spec, body = inline.body },
    })
  else
    Publisher.add(KEY.worker_channel .. id, PACK.Command {
      verb = verb, job = job.id, attempt = job.attempt, inline = nil,
    })
  end
end

-- Whether it takes jobs. A worker that is not subscribed gets none, long before it counts as dead.
local reachable = {}
function Worker.ready(worker)
  if not worker or worker.state ~= 'ready' or worker.drained then return false end
  local id = worker.id
  if reachable[id] == nil then
    reachable[id] = call('EXISTS', KEY.heartbeat .. id) == 1 and Publisher.has_subscriber(KEY.worker_channel .. id)
  end
  return reachable[id]
end

-- Whether a pool's jobs run only the engine's tokenizer. They take no slot.
local function tokenizes(pool)
  return string.find(pool, CONST.IN_POOL_ID.COUNT_TOKENS, 1, true)
    or string.find(pool, CONST.IN_POOL_ID.TOKENIZE, 1, true)
end

function Worker.has_slot(worker)
  return Worker.ready(worker) and worker.running - (worker.tokenizing or 0) < worker.capacity
end

-- What the shard's policy ranks a free worker by, lowest first.
local function cost(worker)
  if worker.trial_due then return -1 end -- first, so that it gets its trial job even on a quiet fleet
  local policy = setting('policy')
  if policy == 'least-loaded' then return worker.running / worker.capacity end
  if policy == 'round-robin' then return tonumber(worker.last_assigned or 0) end
  -- 'fastest': the time per token, stretched by the load. Paces within about 20% of each other count
  -- as equal, so that noise does not send every job to one worker.
  local TRY_EVERY = 30000 -- a worker with no measured pace gets one job this often, which measures it
  if not worker.pace and worker.running == 0 and now >= (worker.last_assigned or 0) / 1000 + TRY_EVERY then
    return 0
  end
  local pace = worker.pace or tonumber(call('HGET', SHARD, 'pace')) or 0.02
  local rounded = 1.2 ^ math.floor(math.log(pace) / math.log(1.2))
  return rounded * (1 + (worker.running + 1) / worker.capacity)
end

-- Notes that the worker's rank among the free ones may have changed. `Worker.sort` works it out, once.
local unsorted = {}
function Worker.rerank(worker)
  unsorted[worker] = true
end

function Worker.sort()
  for worker in pairs(unsorted) do
    unsorted[worker] = nil
    local free = KEY.free .. worker.role
    if Worker.has_slot(worker) then
      call('ZADD', free, worker.role == 'prefill' and worker.prompt_bytes or cost(worker), worker.id)
    else
      call('ZREM', free, worker.id)
    end
  end
end

-- Takes (+1) or frees (-1) one of a worker's slots for a job.
function Worker.occupy(id, job, change)
  if change > 0 then
    call('HSET', KEY.running .. id, job.id, job.attempt)
  else
    call('HDEL', KEY.running .. id, job.id)
    woken.workers[id] = true
  end
  local worker = Worker.get(id)
  if not worker then return end -- its record was lost, which must not keep the job from ending
  worker.running = worker.running + change
  if worker.tokenizing or tokenizes(job.spec.pool) then
    -- Release 0.1.0 ends jobs without lowering this count, so it is also kept within `running`.
    local count = math.min((worker.tokenizing or 0) + (tokenizes(job.spec.pool) and change or 0), worker.running)
    worker.tokenizing = count > 0 and count or nil
  end
  worker.prompt_bytes = worker.prompt_bytes + change * job.spec.body_size
  if job.state.suspect then
    worker.suspects = worker.suspects + change
    if change > 0 and worker.suspects == 1 then
      worker.first_suspect = now
    elseif change > 0 then
      worker.suspects_shared_at = now
    end
  end
  if change > 0 then worker.requests, worker.last_assigned = worker.requests + 1, stamp() end
  Worker.put(id, worker)
  unsorted[worker] = true
end

return Worker, Profile, woken, tokenizes
