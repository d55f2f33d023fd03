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

-- Appends what is new in `data`. It starts at `offset`, which must not be past the output's end.
function Output.append(job, offset, data, token_ids, head)
  local stop, stream = offset + #data, KEY.output .. job.id
  if stop <= job.size then return end
  if offset < job.size then data = string.sub(data, job.size - offset + 1) end
  if token_ids == '' then
    call('XADD', stream, string.format('%d-0', stop), job.attempt, data)
  else
    call('XADD', stream, string.format('%d-0', stop), job.attempt, data, 'token_ids', token_ids)
  end
  call('HSET', job.key, 'size', string.format('%d', stop))
  if job.size == 0 then call('PEXPIREAT', stream, Job.fallback_expiry(Job.get(job.id))) end
  Output.publish(job, job.size, data, head)
  if stop % CHARGE_STEP < #data then grown[job] = true end
  job.size = stop
end

function Output.clear(job)
  job.size = 0
  call('DEL', KEY.output .. job.id)
  call('HSET', job.key, 'size', 0)
end

-- Frees the output of a job that will not be resumed, and its checkpoints.
function Output.discard(job)
  Output.clear(job)
  for _, field in ipairs(call('HKEYS', job.key)) do
    if string.find(field, '^checkpoint:') then call('HDEL', job.key, field) end
  end
end

return Output, CHARGE_STEP, grown
