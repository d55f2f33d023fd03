-- A hash of JSON records, each read at most once per call and written back by `write`.
local call, report = import 'base'

-- A record that is not JSON, or lacks the `required` field, is reported and counts as missing.
local function Records(key, required)
  local cached, changed, records = {}, {}, {}

  function records.get(id)
    local record = cached[id]
    if record == nil then
      record = call('HGET', key, id)
      if record then
        local ok, decoded = pcall(cjson.decode, record)
        record = ok and type(decoded) == 'table' and decoded[required] ~= nil and decoded
        if not record then report(nil, 'a record in ' .. key .. ' is damaged') end
      end
      cached[id] = record
    end
    return record
  end

  function records.put(id, record) -- false deletes
    cached[id], changed[id] = record, true
  end

  function records.write(on_written)
    for id in pairs(changed) do
      if cached[id] then
        call('HSET', key, id, cjson.encode(cached[id]))
      else
        call('HDEL', key, id)
      end
      if on_written then on_written(id, cached[id]) end
    end
  end

  return records
end

return Records
