-- The record of the latest jobs that ended, and what each of them used.
local CONST, KEY, PACK = import 'schema'
local call, BATCH = import 'base'
local setting = import 'settings'
local Usage = import 'usage'

local History = {}
local ids, fields = {}, {}

-- Input, cached and output tokens, and whether they are estimates. The engine's own figures come only with
-- a whole answer. Of any other, what counts is the output that Redis has taken for its readers.
local function count(job, result)
  local MAX = 2 ^ 32 -- an engine may say anything
  local state, input, output = job.state, result.input_tokens or 0, result.output_tokens or 0
  if state.phase == 'done' and input > 0 then
    return math.min(input, MAX), math.min(result.cached_tokens or 0, input, MAX), math.min(output, MAX), false
  end
  if job.spec.streamed then
    if output == 0 then output = (state.earlier_tokens or 0) + (job.tokens or 0) end
    return output > 0 and state.input_estimate or 0, 0, math.min(output, MAX), output > 0
  end
  if state.phase ~= 'done' or not result.input_estimate then return 0, 0, 0, false end
  if output == 0 and job.spec.route ~= CONST.EMBEDDINGS then output = math.floor(job.size / CONST.BYTES_PER_TOKEN) end
  return result.input_estimate, 0, math.min(output, MAX), true
end

-- A caller can make a job's reason and requirements long, and nobody is charged for the history.
local MAX_TEXT = 400
local function shorten(text)
  if not text or #text <= MAX_TEXT then return text end
  return string.gsub(string.sub(text, 1, MAX_TEXT), '[\192-\255][\128-\191]*$', '') .. '...' -- no half of a character
end

-- Takes a job that has just ended. `result` is as for `Lifecycle.finish`.
function History.add(job, result)
  local spec, state = job.spec, job.state
  local input, cached, output, estimated = count(job, result)
  Usage.add(spec, input, cached, output, estimated)
  if setting('history') == 0 then return end
  local requires = #spec.pool <= MAX_TEXT and spec.requires or nil
  ids[#ids + 1], fields[#fields + 1] = job.id, job.id
  fields[#fields + 1] = table.concat({ PACK.EndedJob {
    state = state.phase, code = state.code, reason = shorten(state.reason), tenant = spec.tenant, key = spec.key,
    name = spec.name, model = spec.model, fell_back = state.fell_back, route = spec.route,
    requires = requires, priority = spec.priority, detached = spec.detached, streamed = spec.streamed,
    submitted = state.submitted, started = state.started, began = state.began, first_output = state.first_output,
    ended = state.ended, attempts = state.attempts, worker = state.worker_name, setbacks = state.failed_attempts,
    input_tokens = input, cached_tokens = cached, output_tokens = output, estimated = estimated,
  } })
end

-- Drops some of the oldest records, if there are too many. Returns whether there still are.
function History.trim(length)
  local excess = (length or call('LLEN', KEY.history_order)) - setting('history')
  if excess > 0 then call('HDEL', KEY.history, unpack(call('RPOP', KEY.history_order, math.min(excess, 5 * BATCH)))) end
  return excess > 5 * BATCH
end

function History.write()
  for first = 1, #ids, BATCH do -- `unpack` has a limit
    local last = math.min(first + BATCH - 1, #ids)
    call('HSET', KEY.history, unpack(fields, 2 * first - 1, 2 * last))
    History.trim(call('LPUSH', KEY.history_order, unpack(ids, first, last)))
  end
end

return History
