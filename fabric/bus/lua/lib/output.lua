-- Writes a job's output, which is one run of bytes. Each entry of its stream has the offset of its end
-- as its id, and names the attempt that wrote it. One attempt always writes the same bytes at the same
-- offsets, so comparing offsets detects a repeated write, a repeated delivery and a lost write alike.
local CONST, KEY, PACK = import 'schema'
local call, INLINE = import 'base'
local Job = import 'jobs'
local Publisher = import 'publisher'

local Output = {}
local CHARGE_STEP = 65536 -- output is charged to its tenant in steps, which keeps that off the token path
local grown = {} -- the jobs whose output passed a multiple of CHARGE_STEP in this call

local channels = {} -- by `readers`, which many jobs have in common
local function channels_of(readers)
  if not channels[readers] then
    channels[readers] = {}
    for inbox in string.gmatch(readers, '%S+') do table.insert(channels[readers], KEY.inbox_channel .. inbox) end
  end
  return channels[readers]
end

-- Sends a delivery to each of the job's readers. If it is too large, they are told to fetch it.
function Output.publish(job, offset, data, head, outcome)
  if #data + #(outcome or '') > INLINE then offset, data, outcome = CONST.FETCH_OFFSET, '', nil end
  for _, channel in ipairs(channels_of(job.readers)) do
    Publisher.add(channel, PACK.Delivery {
      job = job.id, attempt = job.attempt, offset = offset, data = data, head = head, outcome = outcome,
    })
  end
end

-- Adds an entry that ends at `stop`, unless the stream is that long already. Returns whether it did.
-- `tokens` is how many the attempt has written up to there, as text.
function Output.store(job, stop, data, tokens, token_ids, compressed)
  if stop <= job.size then return false end
  local stream, size = Job.stream(job), string.format('%d', stop)
  if compressed then
    call('XADD', stream, size .. '-0', job.attempt, data, 'token_ids', token_ids, 'zstd', '')
  elseif token_ids == '' then
    call('XADD', stream, size .. '-0', job.attempt, data)
  else
    call('XADD', stream, size .. '-0', job.attempt, data, 'token_ids', token_ids)
  end
  if job.compact then
    call('HSET', job.key, 'size', size, 'tokens', tokens, 'compact_size', size)
  else
    call('HSET', job.key, 'size', size, 'tokens', tokens)
  end
  if job.size == 0 then call('PEXPIREAT', stream, Job.fallback_expiry(Job.get(job.id))) end
  if stop % CHARGE_STEP < stop - job.size then grown[job] = true end
  job.size, job.tokens = stop, tokens
  return true
end

-- Stores and publishes what is new in `data`. It starts at `offset`, which must not be past the output's end.
function Output.append(job, offset, data, tokens, token_ids, head)
  local start, stop = job.size, offset + #data
  if offset < start then data = string.sub(data, start - offset + 1) end
  if Output.store(job, stop, data, tokens, token_ids) then Output.publish(job, start, data, head) end
end

-- Stores and publishes a job's packed `JobResult`. Release 0.1.0 cannot read a compact job, and would wait
-- for its output for ever. So the fields that it knows show a job with no output and an error.
function Output.close(job, outcome, head)
  if job.compact then
    call('HSET', job.key, 'compact_outcome', outcome, 'size', '0', 'outcome', table.concat({ PACK.JobResult {
      state = 'failed', code = 'stream_interrupted', reason = 'Upgrade inference-fabric to read this job.',
      model = '', worker = '', provider = '', attempts = 0, waited = 0, input_tokens = 0, output_tokens = 0,
      upstream_error = nil,
    } }))
  else
    call('HSET', job.key, 'outcome', outcome)
  end
  Output.publish(job, job.size, '', head, outcome)
end

function Output.clear(job)
  job.size = 0
  call('DEL', Job.stream(job))
  call('HSET', job.key, 'size', 0)
  if job.compact then call('HSET', job.key, 'compact_size', 0) end
end

-- Frees the output of a job that will not be resumed, and its checkpoints.
function Output.discard(job)
  Output.clear(job)
  job.discarded = true
  for _, field in ipairs(call('HKEYS', job.key)) do
    if string.find(field, '^checkpoint:') then call('HDEL', job.key, field) end
  end
end

return Output, CHARGE_STEP, grown
