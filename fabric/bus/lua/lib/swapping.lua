-- Groups jobs by model on a host that swaps models in and out, where each change of model costs a load.
-- The model of a worker's latest job has the turn. Jobs for other models wait until it has no more work,
-- or until its `ModelTurn` ends.
local KEY = import 'schema'
local call = import 'base'
local now = import 'clock'
local contains, model_of = import 'pools'
local Profile = import 'workers'

local Swapping = {}
local MIN_TURN, MAX_TURN = 10000, 60000

local function in_memory(worker, model)
  local loaded = Profile.get(worker.id).loaded
  return contains(loaded, model) or contains(loaded, model .. ':latest')
end

-- The profile lags behind a load by a few seconds, and the turn does not.
function Swapping.has_model_loaded(job, worker)
  if not worker.swaps then return true end
  local model = model_of(job.spec.model)
  return worker.model_turn and worker.model_turn.model == model or in_memory(worker, model)
end

-- The highest priority among the model's queued jobs that fit the worker, or nil if there are none.
local function queued_priority(worker, model)
  local highest
  for _, pool in ipairs(call('SINTER', KEY.backlog, KEY.worker_pools .. worker.id)) do
    if model_of(cjson.decode(pool)[1]) == model then
      for _, queue in ipairs({ KEY.ahead .. pool, KEY.lane_order .. pool }) do
        local score = call('ZRANGE', queue, 0, 0, 'WITHSCORES')[2]
        if score then highest = math.max(highest or -math.huge, -score) end
      end
    end
  end
  return highest
end

function Swapping.allows(job, worker)
  local turn = worker.swaps and worker.model_turn
  if not turn or now >= turn.ends then return true end
  local model = model_of(job.spec.model)
  if model == turn.model or in_memory(worker, model) and in_memory(worker, turn.model) then return true end
  local queued = queued_priority(worker, turn.model)
  if queued then return job.spec.priority > queued end
  -- The host may have room for both models, so running jobs alone hold this one back only briefly.
  return worker.running == 0 or job.spec.priority > turn.priority or now >= job.state.submitted + MIN_TURN
end

function Swapping.note_assigned(job, worker)
  local model, turn = model_of(job.spec.model), worker.model_turn
  if not turn or turn.model ~= model then turn = { model = model, began = now, ends = now + MAX_TURN } end
  worker.model_turn, turn.priority = turn, job.spec.priority
end

-- A turn's first job includes the load. The turn goes on for twice as long again, so that a slow load
-- is worth its time. A failure ends it, so that a broken model holds up no other.
function Swapping.note_ended(job, worker, served)
  local turn = worker.model_turn
  if turn.model ~= model_of(job.spec.model) then return end
  if not served then
    worker.model_turn = nil
  elseif turn.began then
    turn.ends, turn.began = math.min(turn.ends, now + math.max(MIN_TURN, 2 * (now - turn.began))), nil
  end
end

return Swapping
