-- A job's output is one run of bytes. Each entry of its stream has the offset of its end as its id,
-- and the attempt that wrote it. One attempt always writes the same bytes at the same offsets, so a
-- repeated write, a repeated delivery and a lost write are all told by comparing offsets.
--
-- inbox:ID        a reading client's channel
--#include jobs

local Output = {}

local channels = {} -- many jobs have the same readers
local function channels_of(readers)
  if not channels[readers] then
    channels[readers] = {}
    for inbox in string.gmatch(readers, '%S+') do table.insert(channels[readers], P .. 'inbox:' .. inbox) end
  end
  return channels[readers]
end

-- Posts a delivery: [job, attempt, offset, data, head, outcome]. One too large to publish goes with
-- offset -1, which no reader can place and so makes it fetch.
function Output.announce(job, offset, data, head, outcome)
  if #data + #(outcome or '') > INLINE then offset, data, outcome = -1, '', nil end
  local place = cmsgpack.pack(job.id, job.attempt, offset)
  for _, channel in ipairs(channels_of(job.readers)) do
    Mail.post(channel, '\150', place, binary(data), data, head or '\192', outcome or '\192')
  end
end

-- Appends what is new in `data`, which starts at `offset`, no later than the output's end.
function Output.append(job, offset, data, token_ids, head)
  local stop, out = offset + #data, P .. 'out:' .. job.id
  if stop <= job.size then return end
  if offset < job.size then data = string.sub(data, job.size - offset + 1) end
  if token_ids == '' then
    call('XADD', out, string.format('%d-0', stop), job.attempt, data)
  else
    call('XADD', out, string.format('%d-0', stop), job.attempt, data, 'token_ids', token_ids)
  end
  call('HSET', job.key, 'size', string.format('%d', stop))
  if job.size == 0 then call('PEXPIREAT', out, Job.horizon(Job.get(job.id))) end
  Output.announce(job, job.size, data, head)
  job.size = stop
end

function Output.clear(job)
  job.size = 0
  call('DEL', P .. 'out:' .. job.id)
  call('HSET', job.key, 'size', 0)
end

-- Whether a reader that has `offset` bytes, the last of them from `attempt`, has this history.
-- It may be ahead of a server that lost writes, as long as that attempt is there to repeat them.
function Output.agrees(job, attempt, offset)
  if offset == 0 or attempt == job.attempt then return true end
  local entry = call('XRANGE', P .. 'out:' .. job.id, string.format('%d', offset), '+', 'COUNT', 1)[1]
  return entry ~= nil and entry[2][1] == attempt
end

-- About `budget` bytes after `offset`, as {attempt, data, attempt, data, ...}, and how many exactly.
function Output.read(job, offset, budget)
  local out, from = P .. 'out:' .. job.id, string.format('%d', offset + 1)
  local entries = call('XRANGE', out, from, string.format('%d', offset + budget))
  if #entries == 0 then entries = call('XRANGE', out, from, '+', 'COUNT', 1) end
  local pieces, parts, at = {}, {}, offset
  for i, entry in ipairs(entries) do
    local stop, attempt = tonumber(string.match(entry[1], '%d+')), entry[2][1]
    parts[#parts + 1], at = string.sub(entry[2][2], at - stop), stop
    if i == #entries or entries[i + 1][2][1] ~= attempt then
      pieces[#pieces + 1] = attempt
      pieces[#pieces + 1], parts = table.concat(parts), {}
    end
  end
  return pieces, at - offset
end

-- Adds or removes one reader. Any others that no longer listen are dropped with the change.
function Output.set_reader(job, inbox, reading)
  if (string.find(job.readers, inbox, 1, true) ~= nil) == reading then return end
  local readers = { reading and inbox or nil }
  for other in string.gmatch(job.readers, '%S+') do
    if other ~= inbox and subscribed(P .. 'inbox:' .. other) then readers[#readers + 1] = other end
  end
  job.readers = table.concat(readers, ' ')
  call('HSET', job.key, 'readers', job.readers)
end
